// The controls for a model, and the job that they run. The server's page and the JavaScript
// package's page both show this view.
//
// A model has the fields of an entry of `/v1/models`, and those of these methods that it needs:
//   predict(input, options, signal)          one result of `/v1/predict`, with UTF-16 offsets. A picture
//                                            or a recording is a File. A fourth argument may be
//                                            called with a recording's seconds so far, and in all.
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
import { languageName } from "./media.js";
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
      <label id="upload" class="drop">
        <span id="upload-hint"></span>
        <input id="inputs" type="file" multiple />
      </label>
      <label for="text" id="hint"></label>
      <textarea id="text" dir="auto"></textarea>
      <label for="second" id="second-hint"></label>
      <textarea id="second" rows="6" dir="auto"></textarea>
      <div class="controls">
        <button id="run">Run</button>
        <button id="stop" type="button" hidden>Stop</button>
        <button id="clear" type="button" hidden>New chat</button>
        <label id="spoken">Language <select id="language"></select></label>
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
let files = []; // The pictures or recordings that were chosen last.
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
  $("inputs").addEventListener("change", () => {
    takeFiles([...$("inputs").files]);
    $("inputs").value = ""; // Or else picking the same file again would not count as a change.
  });
  document.addEventListener("paste", (event) => takeFiles([...event.clipboardData.files]));
  $("text").addEventListener("keydown", (event) => {
    const isSend = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (isSend && form.isChat) run(event);
  });
}

/** Gives `take` the files that are dropped anywhere on the page. It returns whether it takes them. */
export function onDrop(take) {
  document.addEventListener("dragover", (event) => event.preventDefault());
  document.addEventListener("drop", (event) => {
    const dropped = [...event.dataTransfer.files]; // Dragged text goes where it is dropped.
    if (dropped.length && take(dropped)) event.preventDefault();
  });
}

/** Runs the model on these, if it reads files. Returns whether it does. */
export function takeFiles(chosen) {
  if (!form?.accept || !chosen.length) return false;
  dropJob();
  files = chosen;
  $("form").requestSubmit();
  return true;
}

/** What the user wrote and chose stays, and so does the conversation. */
export function showModel(chosen) {
  dropJob();
  if (chosen.reads !== model?.reads) files = [];
  model = chosen;
  const documents = documentFormats().map((format) => [format, FORMATS[format].name]);
  const formats = isTranslator() ? [...documents, ...Object.entries(PLAIN_FORMATS)] : [];
  $("format").replaceChildren(...formats.map(([format, name]) => new Option(name, format)));
  if (formats.some(([format]) => format === chosenFormat)) $("format").value = chosenFormat;
  else if (model.reads_whole) $("format").value = "whole";
  $("document").accept = suffixesOf(documentFormats()).join();
  offerLanguages();
  $("form").hidden = false;
  showControls();
}

function offerLanguages() {
  const chosen = $("language").value;
  const option = (code) => new Option(languageName(code), code, false, code === chosen);
  const options = (model.spoken_languages ?? []).map(option).sort((a, b) => a.text.localeCompare(b.text));
  $("language").replaceChildren(new Option("Detect it", ""), ...options);
  $("spoken").hidden = options.length < 2;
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
  $("hint").textContent = $("upload-hint").textContent = form.label;
  $("hint").hidden = $("text").hidden = Boolean(form.accept);
  $("upload").hidden = !form.accept;
  $("inputs").accept = form.accept ?? "";
  $("text").rows = form.second ? 2 : 6;
  $("second-hint").textContent = form.second ?? "";
  $("second").hidden = $("second-hint").hidden = !form.second;
  $("run").textContent = form.isChat ? "Send" : "Run";
  $("view").classList.toggle("chatting", Boolean(form.isChat));
  $("clear").hidden = $("conversation").hidden = !form.isChat;
  $("formats").hidden = !isTranslator();
  $("documents").hidden = !documentFormats().length;
  const hasBeams = model.reads === "audio" || (isTranslator() && !($("format").value in FORMATS));
  $("search").hidden = $("beams").disabled = !hasBeams;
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
  if (form.accept ? !files.length : !$("text").value.trim()) {
    $("progress").textContent = "";
    $(form.accept ? "inputs" : "text").focus();
    throw new Error(form.accept ? "Choose a file." : `Write something in the ${form.second ? "first " : ""}box.`);
  }
  const options = { ...PREDICT_OPTIONS[model.task] };
  if (!$("search").hidden && $("beams").value) options.num_beams = Number($("beams").value);
  if (!$("spoken").hidden && $("language").value) options.language = $("language").value;
  return { text: $("text").value, second: $("second").value, format: $("format").value, files, options };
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
