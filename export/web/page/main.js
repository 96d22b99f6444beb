// Opens the file that is picked or dropped, and hands its model to view.js.

import { load } from "../index.js";
import { forView } from "./local-model.js";
import { mount, showModel } from "./view.js";
import { WorkerSession } from "./worker-session.js";

const $ = (id) => document.getElementById(id);

let current = null; // The `model` in use, and its file's `name`.
let loading = null; // The AbortController of the file that is being opened.
let lastFile = null;

/** The model in use is closed only once the new one works. */
async function open(file) {
  loading?.abort();
  loading = new AbortController();
  lastFile = file;
  const { signal } = loading;
  const clock = startLoading();
  try {
    const model = await read(file, signal);
    showModel(forView(model));
    current?.model.close();
    current = { model, name: file.name };
    endLoading(`${file.name} is ready. Its task is ${model.task}.`);
  } catch (error) {
    if (signal !== loading?.signal) return; // Another file has taken its place.
    const kept = current ? ` ${current.name} is still in use.` : "";
    if (signal.aborted) endLoading(`Stopped loading ${file.name}.${kept}`);
    else endLoading(`${file.name} was not opened. ${error.message}${kept}`, true);
  } finally {
    clearInterval(clock);
  }
}

async function read(file, signal) {
  const bytes = new Uint8Array(file.size);
  const reader = file.stream().getReader();
  for (let done = 0; done < file.size; ) {
    showProgress(`Reading ${file.name}…`, done / file.size);
    const { value: chunk } = await reader.read();
    signal.throwIfAborted();
    bytes.set(chunk, done);
    done += chunk.length;
  }
  const createSession = (graph) => WorkerSession.open(graph, signal, showProgress);
  return load(bytes, { createSession, signal });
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

mount($("view"));
$("file").addEventListener("change", () => {
  const [file] = $("file").files;
  $("file").value = ""; // Or else picking the same file again would not count as a change.
  if (file) open(file);
});
$("cancel").addEventListener("click", () => loading?.abort());
$("retry").addEventListener("click", () => open(lastFile));
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  const [file] = event.dataTransfer.files;
  if (!file) return; // Dragged text goes where it is dropped.
  event.preventDefault();
  open(file);
});

$("file").disabled = false;
$("status").textContent = "Choose a model.";
