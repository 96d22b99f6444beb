// The form for a model's task, and its results. Every text enters the page as a text node, never
// as markup. The server's page and the JavaScript package's page both run this file.
//
// A model has the fields of an entry of `/v1/models`, and those of these methods that it needs:
//   predict(input, options, signal)          one result of `/v1/predict`, with UTF-16 offsets
//   rank(query, documents, signal)           `{score, text}` for each document, best first
//   generate(prompt, signal, onFinish)       an async iterable of pieces, and why they ended
//   chat(messages, signal, onFinish)         likewise
//   translateDocument(text, format, signal)  the translated `text`, and `notices` about it
// An error whose name is "InputError" concerns one input alone, so the other inputs still run.

const VECTOR_NUMBERS_SHOWN = 8;
const LINES = "lines"; // The form that is no document.
const FORMATS = {
  text: { name: "Plain text document", suffixes: [".txt", ".text"] },
  markdown: { name: "Markdown", suffixes: [".md", ".markdown", ".mdx"] },
  html: { name: "HTML", suffixes: [".html", ".htm", ".xhtml", ".ejs", ".erb", ".hbs", ".jsp", ".php"] },
  srt: { name: "SRT subtitles", suffixes: [".srt"] },
  vtt: { name: "WebVTT subtitles", suffixes: [".vtt"] },
  po: { name: "gettext PO", suffixes: [".po", ".pot"] },
};

const MARKUP = `
  <div id="conversation" role="log"></div>
  <form id="form" hidden>
    <div id="documents">
      <label for="format">Form</label>
      <select id="format"></select>
      <label for="document">Open a file, or write below</label>
      <input id="document" type="file" />
    </div>
    <label for="text" id="hint"></label>
    <textarea id="text" rows="4" dir="auto"></textarea>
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
  <div id="results" aria-live="polite"></div>
`;

const $ = (id) => document.getElementById(id);

let model = null;
let messages = [];
let running = null; // The AbortController of the job that is under way.
let opened = null; // The file in the text area: its `name`, `text`, `bom`, and how it is `shown`.

/** Puts the view in an element. It stays empty until `showModel`. */
export function mount(parent) {
  parent.innerHTML = MARKUP;
  $("form").addEventListener("submit", run);
  $("clear").addEventListener("click", startAgain);
  $("stop").addEventListener("click", () => running?.abort());
  $("format").addEventListener("change", showControls);
  $("document").addEventListener("change", () => reporting(openDocument));
  $("text").addEventListener("keydown", (event) => {
    const isSend = event.key === "Enter" && !event.shiftKey && !event.isComposing;
    if (isSend && model.chats) run(event);
  });
}

export function showModel(chosen) {
  model = chosen;
  const formats = documentFormats();
  const options = formats.map((format) => new Option(FORMATS[format].name, format));
  $("format").replaceChildren(...options, new Option("A sentence on each line", LINES));
  $("document").accept = formats.flatMap((format) => FORMATS[format].suffixes).join();
  $("form").hidden = false;
  startAgain();
}

/** Runs `work`, and shows the error that it throws, if any. */
export async function reporting(work) {
  $("error").textContent = "";
  try {
    await work();
  } catch (error) {
    $("error").textContent = error.message;
    $("messages").scrollIntoView({ block: "nearest" });
  }
}

function startAgain() {
  running?.abort();
  endJob();
  messages = [];
  clearResults();
  for (const id of ["conversation", "progress", "error"]) $(id).replaceChildren();
  showControls();
}

const documentFormats = () => (model.document_formats ?? []).filter((x) => x in FORMATS);
const takesDocument = () => $("format").value !== LINES;

function showControls() {
  $("hint").textContent = hint();
  $("run").textContent = model.chats ? "Send" : "Run";
  $("clear").hidden = !model.chats;
  $("documents").hidden = !documentFormats().length;
  $("search").hidden = $("beams").disabled = model.task !== "translate" || takesDocument();
}

function hint() {
  if (takesDocument()) return "The document";
  if (model.chats) return "Your message. Enter sends it.";
  if (model.generates) return "A text to continue";
  if (model.reranks) return "A query, and then a document on each line";
  return model.page_hint ?? (model.pairs ? "Two texts, one on each line" : "A text on each line");
}

// Running

async function run(event) {
  event.preventDefault();
  const text = $("text").value;
  if (running || !text.trim()) return;
  const { signal } = startJob();
  const start = performance.now();
  await reporting(async () => {
    let outcome = "";
    try {
      let isCut = false;
      await action()(text, signal, (reason) => (isCut = reason === "length"));
      outcome = `Done in ${((performance.now() - start) / 1000).toFixed(2)} s.`;
      if (isCut) outcome += " The text was cut at its length limit.";
    } catch (error) {
      if (!signal.aborted) throw error;
      outcome = "Stopped.";
    } finally {
      // After a change of model, the controls are no longer this job's.
      if (running?.signal === signal) {
        $("progress").textContent = outcome;
        endJob();
      }
    }
  });
}

function action() {
  if (takesDocument()) return translateDocument;
  if (model.chats) return chat;
  if (model.generates) return continueText;
  return model.reranks ? rank : predict;
}

// A control that is disabled or hidden loses the keyboard's focus, so the other one takes it.
function startJob() {
  running = new AbortController();
  clearResults();
  $("stop").hidden = false;
  if (document.activeElement === $("run")) $("stop").focus();
  $("run").disabled = true;
  $("progress").textContent = "Working…";
  $("messages").scrollIntoView({ block: "nearest" });
  return running;
}

function endJob() {
  running = null;
  $("run").disabled = false;
  if (document.activeElement === $("stop")) $("run").focus();
  $("stop").hidden = true;
}

/** The lines that are not blank, each with its `number`. */
function linesOf(text) {
  const lines = text.split("\n").map((line, index) => ({ line, number: index + 1 }));
  return lines.filter(({ line }) => line.trim());
}

async function predict(text, signal) {
  const lines = linesOf(text);
  const beams = !$("search").hidden && $("beams").value;
  const options = { ...model.page_options, ...(beams && { num_beams: Number(beams) }) };
  if (model.pairs && !model.reranks) {
    if (lines.length !== 2) throw new Error("Give two texts, one on each line.");
    const pair = lines.map(({ line }) => line);
    return addResult(...shown(await model.predict(pair, options, signal)));
  }
  const failures = [];
  for (const [index, { line, number }] of lines.entries()) {
    if (lines.length > 1) $("progress").textContent = `Working on ${index + 1} of ${lines.length}…`;
    try {
      addResult(...shown(await model.predict(line, options, signal)));
    } catch (error) {
      if (error.name !== "InputError" || signal.aborted) throw error;
      failures.push(`Line ${number}: ${error.message}`);
      addResult(failures.at(-1)).classList.add("failure");
    }
  }
  if (failures.length === 1) throw new Error(failures[0]);
  if (failures.length) throw new Error(`${failures.length} lines failed. Their results say why.`);
}

async function rank(text, signal) {
  const [query, ...documents] = linesOf(text).map(({ line }) => line);
  if (!documents.length) return predict(text, signal);
  for (const { score, text } of await model.rank(query, documents, signal)) {
    addResult(element("b", {}, `${Number.isFinite(score) ? score.toFixed(3) : "No score:"} `), text);
  }
}

async function continueText(prompt, signal, onFinish) {
  const box = addResult(element("b", {}, prompt));
  for await (const piece of model.generate(prompt, signal, onFinish)) box.append(piece);
}

async function chat(content, signal, onFinish) {
  const turns = messages;
  const asked = { role: "user", content };
  const reply = { role: "assistant", content: "" };
  const boxes = [asked, reply].map((x) => element("div", { className: x.role, dir: "auto" }, x.content));
  $("conversation").append(...boxes);
  $("text").value = "";
  try {
    for await (const piece of model.chat([...turns, asked], signal, onFinish)) {
      reply.content += piece;
      boxes[1].append(piece);
      $("form").scrollIntoView({ block: "nearest" });
    }
  } catch (error) {
    // A message that got no reply goes back to be edited. A begun reply stays as far as it came.
    if (reply.content) {
      turns.push(asked, reply);
    } else {
      for (const box of boxes) box.remove();
      $("text").value ||= content;
    }
    throw error;
  }
  turns.push(asked, reply);
}

// Documents

async function openDocument() {
  const [file] = $("document").files;
  if (!file) return;
  try {
    const format = formatOf(file.name);
    const whole = utf8(await file.arrayBuffer(), file.name);
    const bom = whole.startsWith("\ufeff") ? "\ufeff" : "";
    const text = whole.slice(bom.length);
    $("format").value = format;
    $("text").value = text;
    opened = { name: file.name, text, bom, shown: $("text").value };
    showControls();
  } catch (error) {
    $("document").value = "";
    throw error;
  }
}

function formatOf(name) {
  const suits = (format) => FORMATS[format].suffixes.some((x) => name.toLowerCase().endsWith(x));
  const format = documentFormats().find(suits);
  if (format) return format;
  const suffixes = $("document").accept.replaceAll(",", ", ");
  throw new Error(`${name} cannot be translated. A file's name must end in one of: ${suffixes}.`);
}

function utf8(bytes, name) {
  const problem = new Error(`${name} is not UTF-8 text. Save it as UTF-8, and open it again.`);
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    throw problem;
  }
  if (text.includes("\0")) throw problem; // UTF-16 without a BOM.
  return text;
}

async function translateDocument(text, signal) {
  const format = $("format").value;
  // A text area changes line ends, so a file that was not edited is sent as it was read.
  const file = opened?.shown === text ? opened : null;
  const { text: translation, notices } = await model.translateDocument(file?.text ?? text, format, signal);
  const name = `translated-${file?.name ?? `document${FORMATS[format].suffixes[0]}`}`;
  // With this type, a browser that opens the link does not render it.
  const blob = new Blob([file?.bom ?? "", translation], { type: "application/octet-stream" });
  const link = { id: "download", href: URL.createObjectURL(blob), download: name };
  $("results").append(element("a", link, `Download ${name}`));
  $("results").append(...notices.map((notice) => element("p", { className: "notice" }, notice)));
  addResult(translation);
}

// Results

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function addResult(...children) {
  return $("results").appendChild(element("div", { className: "result", dir: "auto" }, ...children));
}

function clearResults() {
  if ($("download")) URL.revokeObjectURL($("download").href);
  $("results").replaceChildren();
}

// A result is shown by the fields that it has, so a new task needs nothing here.
function shown(result) {
  if (result.entities) return withEntities(result);
  if (result.text === "" && "start" in result) return ["No answer"];
  if (result.masks) return result.masks.length ? result.masks.map(maskRows) : ["No mask to fill"];
  if (result.labels) return result.labels.length ? result.labels.map(classRow) : ["No label"];
  if (result.embedding) {
    const first = result.embedding.slice(0, VECTOR_NUMBERS_SHOWN).map((x) => x.toFixed(3));
    return [`${result.embedding.length} numbers: ${first.join(" ")} …`];
  }
  if ("value" in result && !Number.isFinite(result.value)) return ["No estimate"];
  if ("value" in result) return [String(Number(result.value.toPrecision(7)))];
  return [result.text ?? JSON.stringify(result)];
}

function withEntities({ text, entities }) {
  const parts = [];
  let done = 0;
  for (const { start, end, label, score } of entities) {
    const mark = element("mark", { title: percent(score) }, text.slice(start, end));
    mark.dataset.label = label;
    parts.push(text.slice(done, start), mark);
    done = end;
  }
  return [...parts, text.slice(done)];
}

const percent = (share) => `${(100 * share).toFixed(1)}%`;

function classRow({ label, score }) {
  const meter = element("meter", { value: score, ariaLabel: label });
  const cells = [element("span", {}, label), meter, element("span", {}, percent(score))];
  return element("div", { className: "class" }, ...cells);
}

function maskRows(fillings, index) {
  const rows = fillings.map(({ text, score }) => classRow({ label: text, score }));
  return element("div", {}, element("b", {}, `Mask ${index + 1}`), ...rows);
}
