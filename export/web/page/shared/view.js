// The controls for a model, and the job that they run. The server's page and the JavaScript
// package's page both show this view.
//
// A model has the fields of an entry of `/v1/models`, and those of these methods that it needs:
//   predict(input, options, signal)          one result of `/v1/predict`, with UTF-16 offsets
//   rank(query, documents, signal)           `{score, text}` for each document, best first
//   generate(prompt, signal, onFinish)       an async iterable of pieces, and why they ended
//   chat(messages, signal, onFinish)         likewise, of `{content, reasoning_content}`
//   translateDocument(text, format, signal)  the translated `text`, and `notices` about it
// An error whose name is "InputError" concerns one input alone, so the other inputs still run.

import { newChat } from "./chat.js";
import { FORMATS, openDocument, suffixesOf } from "./documents.js";
import { $ } from "./dom.js";
import { following } from "./following.js";
import { formOf, PLAIN_FORMATS, PREDICT_OPTIONS } from "./forms.js";
import { clearResults } from "./results.js";
import { forPage } from "./wording.js";

const MARKUP = `
  <div id="conversation" role="log" hidden></div>
  <div id="panel">
    <form id="form" hidden>
      <div id="formats">
        <label for="format">Form</label>
        <select id="format"></select>
      </div>
      <div id="documents">
        <label for="document">Open a file, or write below</label>
        <input id="document" type="file" />
      </div>
      <label for="text" id="hint"></label>
      <textarea id="text" dir="auto"></textarea>
      <label for="second" id="second-hint"></label>
      <textarea id="second" rows="6" dir="auto"></textarea>
      <div class="controls">
        <button id="run">Run</button>
        <button id="stop" type="button" hidden>Stop</button>
        <button id="clear" type="button" hidden>New chat</button>
        <label id="search">Beams <input id="beams" type="number" min="1" placeholder="default" /></label>
      </div>
    </form>
    <div id="messages">
      <p id="progress" role="status"></p>
      <p id="error" role="alert"></p>
    </div>
  </div>
  <div id="results" aria-live="polite"></div>
`;

let model = null;
let form = null;
let chosenFormat = null; // The user's choice, which holds for each model that has that format.
let moved = ""; // What `splitPasted` last put in the second box.
let running = null; // The AbortController of the job that is under way.

/** Puts the view in the element `#view`. It stays empty until `showModel`. */
export function mount() {
  $("view").innerHTML = MARKUP;
  $("form").addEventListener("submit", run);
  $("stop").addEventListener("click", () => running?.abort());
  $("clear").addEventListener("click", () => {
    dropJob();
    newChat();
  });
  $("format").addEventListener("change", () => chooseFormat($("format").value));
  $("document").addEventListener("change", () => reporting(openChosenFile));
  $("text").addEventListener("keydown", (event) => {
    const isSend = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (isSend && form.isChat) run(event);
  });
}

/** What the user wrote and chose stays, and so does the conversation. */
export function showModel(chosen) {
  dropJob();
  model = chosen;
  const documents = documentFormats().map((format) => [format, FORMATS[format].name]);
  const formats = isTranslator() ? [...documents, ...Object.entries(PLAIN_FORMATS)] : [];
  $("format").replaceChildren(...formats.map(([format, name]) => new Option(name, format)));
  if (formats.some(([format]) => format === chosenFormat)) $("format").value = chosenFormat;
  else if (model.reads_whole) $("format").value = "whole";
  $("document").accept = suffixesOf(documentFormats()).join();
  $("form").hidden = false;
  showControls();
}

/** Runs `work`, and shows the error that it throws, if any. */
export async function reporting(work) {
  $("error").textContent = "";
  try {
    await work();
  } catch (error) {
    showMessage("error", error.message);
  }
}

function showMessage(id, text) {
  const show = () => ($(id).textContent = text);
  if (form?.isChat) return following(show);
  show();
  if (id === "error") $("messages").scrollIntoView({ block: "nearest" });
}

const isTranslator = () => model.task === "translate";
const documentFormats = () => (model.document_formats ?? []).filter((x) => x in FORMATS);

function chooseFormat(format) {
  $("format").value = chosenFormat = format;
  showControls();
}

async function openChosenFile() {
  const [file] = $("document").files;
  if (!file) return;
  try {
    const format = await openDocument(file, documentFormats());
    // A summariser reads a plain file whole, like any other text.
    if (format !== "text" || $("format").value !== "whole") chooseFormat(format);
  } catch (error) {
    $("document").value = "";
    throw error;
  }
}

function showControls() {
  form = formOf(model, $("format").value);
  $("hint").textContent = form.label;
  $("text").rows = form.second ? 2 : 6;
  $("second-hint").textContent = form.second ?? "";
  $("second").hidden = $("second-hint").hidden = !form.second;
  $("run").textContent = form.isChat ? "Send" : "Run";
  $("view").classList.toggle("chatting", Boolean(form.isChat));
  $("clear").hidden = $("conversation").hidden = !form.isChat;
  $("formats").hidden = !isTranslator();
  $("documents").hidden = !documentFormats().length;
  $("search").hidden = $("beams").disabled = !isTranslator() || $("format").value in FORMATS;
}

// Running

async function run(event) {
  event.preventDefault();
  if (running) return;
  await reporting(async () => {
    const inputs = readForm();
    const { signal } = startJob();
    const start = performance.now();
    let [outcome, isCut] = ["", false];
    const onFinish = (reason) => (isCut ||= reason === "length");
    const onProgress = (message) => showMessage("progress", message);
    try {
      await form.run({ ...inputs, model, signal, onProgress, onFinish });
      const seconds = `${((performance.now() - start) / 1000).toFixed(2)} s`;
      outcome = isCut ? `Cut off at the length limit, after ${seconds}.` : `Done in ${seconds}.`;
    } catch (error) {
      if (!signal.aborted) throw new Error(forPage(error.message), { cause: error });
      outcome = "Stopped.";
    } finally {
      // After a change of model, the controls are no longer this job's.
      if (running?.signal === signal) endJob(outcome);
    }
  });
}

function readForm() {
  if (form.second) splitPasted();
  if (!$("text").value.trim()) {
    $("progress").textContent = "";
    $("text").focus();
    throw new Error(`Write something in the ${form.second ? "first " : ""}box.`);
  }
  const options = { ...PREDICT_OPTIONS[model.task] };
  if (!$("search").hidden && $("beams").value) options.num_beams = Number($("beams").value);
  return { text: $("text").value, second: $("second").value, format: $("format").value, options };
}

/** Of several lines in the first box, all but one move to the second, unless the user wrote there. */
function splitPasted() {
  const [first, ...rest] = $("text").value.trim().split("\n");
  const isFree = !$("second").value.trim() || $("second").value === moved;
  if (!rest.length || !isFree) return;
  $("text").value = first;
  $("second").value = moved = rest.join("\n");
}

// A control that is disabled or hidden loses the keyboard's focus, so the other one takes it.
function startJob() {
  running = new AbortController();
  clearResults();
  $("stop").hidden = false;
  if (document.activeElement === $("run")) $("stop").focus({ preventScroll: true });
  $("run").disabled = true;
  showMessage("progress", "Working…");
  $("messages").scrollIntoView({ block: "nearest" });
  return running;
}

function endJob(outcome) {
  running = null;
  showMessage("progress", outcome);
  $("run").disabled = false;
  if (document.activeElement === $("stop")) $("run").focus({ preventScroll: true });
  $("stop").hidden = true;
}

/** Ends the job that is under way, and removes what the last one showed. */
function dropJob() {
  running?.abort();
  endJob("");
  clearResults();
  $("error").textContent = "";
}
