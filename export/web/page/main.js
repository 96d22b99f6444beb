// Opens the file that is picked or dropped, and hands its model to view.js.

import { MissingDataError } from "../data-file.js";
import { load } from "../index.js";
import { forView } from "./local-model.js";
import { $ } from "./shared/dom.js";
import { kindOf } from "./shared/forms.js";
import { mount, onDrop, showModel, takeFiles } from "./shared/view.js";
import { WorkerSession } from "./worker-session.js";

let current = null; // The `model` in use, and its file's `name`.
let loading = null; // The AbortController of the file that is being opened.
let lastFiles = {}; // The `file` of the model, and the `data` that holds a large one's weights.

/** A data file may also come after its model. */
function choose(files) {
  const data = files.find(({ name }) => name.endsWith(".data"));
  const file = files.find((other) => other !== data) ?? lastFiles.file ?? data;
  open({ file, data });
}

/** The model in use is closed only once the new one works. */
async function open({ file, data }) {
  loading?.abort();
  loading = new AbortController();
  lastFiles = { file, data };
  const { signal } = loading;
  const clock = startLoading();
  try {
    const model = await read(file, data, signal);
    const shown = forView(model, file.name);
    showModel(shown);
    current?.model.close();
    current = { model, name: file.name };
    endLoading(`${file.name} is ready. Its task is ${kindOf(shown)}.`);
  } catch (error) {
    if (signal !== loading?.signal) return; // Another file has taken its place.
    const kept = current ? ` ${current.name} is still in use.` : "";
    if (signal.aborted) endLoading(`Stopped loading ${file.name}.${kept}`);
    else endLoading(`${file.name} was not opened. ${explained(error)}${kept}`, true);
  } finally {
    clearInterval(clock);
  }
}

function explained(error) {
  if (!(error instanceof MissingDataError)) return error.message;
  return `Its weights are in ${error.fileName}. Choose or drop that file too.`;
}

async function read(file, data, signal) {
  const bytes = new Uint8Array(file.size);
  const reader = file.stream().getReader();
  for (let done = 0; done < file.size; ) {
    showProgress(`Reading ${file.name}…`, done / file.size);
    const { value: chunk } = await reader.read();
    signal.throwIfAborted();
    bytes.set(chunk, done);
    done += chunk.length;
  }
  return load(bytes, {
    data,
    signal,
    createSession: (graph, _, weights) => WorkerSession.open(graph, signal, showProgress, weights),
    createStepSession: (stepFile) => WorkerSession.openStepFile(stepFile, signal, showProgress),
  });
}

/** Without a `share`, the bar only shows that work goes on. */
function showProgress(message, share) {
  if ($("status").textContent !== message) $("status").textContent = message;
  if (share === undefined) $("bar").removeAttribute("value");
  else $("bar").value = share;
}

function startLoading() {
  $("status").className = "";
  $("seconds").textContent = "0 s";
  $("loading").hidden = false;
  if (document.activeElement === $("retry")) $("cancel").focus();
  $("retry").hidden = true;
  $("opening").scrollIntoView({ block: "nearest" });
  const start = performance.now();
  const tick = () => ($("seconds").textContent = `${Math.round((performance.now() - start) / 1000)} s`);
  return setInterval(tick, 1000);
}

function endLoading(message, hasFailed = false) {
  loading = null;
  $("status").textContent = message;
  $("status").className = hasFailed ? "failure" : "";
  $("retry").hidden = !hasFailed;
  if (document.activeElement === $("cancel")) $("file").focus();
  $("loading").hidden = true;
  $("opening").scrollIntoView({ block: "nearest" });
}

mount();
$("file").addEventListener("change", () => {
  const files = [...$("file").files];
  $("file").value = ""; // Or else picking the same file again would not count as a change.
  if (files.length) choose(files);
});
$("cancel").addEventListener("click", () => loading?.abort());
$("retry").addEventListener("click", () => open(lastFiles));
onDrop((files) => {
  const hasModel = files.some(({ name }) => /\.(onnx|data)$/i.test(name));
  if (hasModel || !takeFiles(files)) choose(files);
  return true;
});

$("file").disabled = false;
$("status").textContent = "Choose a model.";
