// The server's page: it lists the models, and runs the chosen one for view.js through the API.

import { $ } from "./dom.js";
import { kindOf } from "./forms.js";
import { mount, onDrop, reporting, showModel, takeFiles } from "./view.js";

const UNREACHABLE = "The server does not answer. Check that it is running, and try again.";
const LOST = "The connection to the server was lost. Check that it is running, and try again.";

const FIELD_NAMES = {
  prompt: "The text",
  text: "The document",
  query: "The query",
  documents: "The list",
  messages: "The conversation",
};

const INPUT_NAMES = { image: "The picture", audio: "The recording" };
const ROOM_FOR_OPTIONS = 1000; // Bytes of a body beside its file.

let models = [];
let shown = null; // The entry of the model in the view.

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server's key is in UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode($("key").value));
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal }).catch(failing(UNREACHABLE));
  if (response.status === 401) {
    $("key-form").hidden = false;
    $("key").focus();
    $("key").select();
    throw new Error(key ? "That API key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw await refusal(response);
  return response;
}

const json = (response) => response.json().catch(failing(LOST));

/** A browser's own words for a failed connection name no cause. */
const failing = (message) => (cause) => {
  throw new Error(message, { cause });
};

async function refusal(response) {
  // A proxy in front of the server answers in its own form.
  const body = await response.json().catch(() => null);
  if (!body?.error?.message) {
    const isTooLarge = response.status === 413;
    return new Error(`${isTooLarge ? `${nameOf("inputs")} is too large.` : UNREACHABLE} (Status ${response.status})`);
  }
  const { message, param, code } = body.error;
  if (code === "model_not_found") $("reconnect").hidden = false;
  const rename = (whole, field, index) => nameOf(field, index) ?? whole;
  const named = message.replace(/^`(\w+)(?:\.(\d+))?`/, rename);
  // The view sends one input at a time, and names its line itself.
  return Object.assign(new Error(named), { name: param?.startsWith("inputs") ? "InputError" : "Error" });
}

/** What the page calls a request's field, or the item at `index` in it. */
function nameOf(field, index) {
  if (field === "documents" && index !== undefined) return `Document ${Number(index) + 1}`;
  if (field === "inputs" && shown.task === "answer") return "The question"; // A context is read in windows.
  if (field === "inputs") return INPUT_NAMES[shown.reads] ?? (shown.pairs ? "The pair" : "The text");
  return FIELD_NAMES[field];
}

// The choices of a stream of server-sent events.
async function* choicesOf(response, onFinish) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  const read = () => reader.read().catch(failing(LOST));
  let rest = "";
  for (let part = await read(); !part.done; part = await read()) {
    const events = (rest + part.value).split("\n\n");
    rest = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield* chunk.choices;
      for (const { finish_reason: reason } of chunk.choices) if (reason) onFinish(reason);
    }
  }
  throw new Error(LOST);
}

/** The server's offsets count code points. An answer's are in its context. */
function withUtf16Offsets(result, input) {
  const offsets = [0];
  for (const character of [input].flat().at(-1)) offsets.push(offsets.at(-1) + character.length);
  const moved = (span) => ({ ...span, start: offsets[span.start], end: offsets[span.end] });
  if (result.entities) return { ...result, entities: result.entities.map(moved) };
  return "start" in result ? moved(result) : result;
}

/** One that the server would refuse for its size is not read at all. */
function dataUrlOf(file, megabytes) {
  const refusal = (problem) => Object.assign(new Error(`${nameOf("inputs")} ${problem}`), { name: "InputError" });
  const most = 0.75 * megabytes; // Base64 has four characters for three bytes.
  if (file.size > most * 1e6 - ROOM_FOR_OPTIONS) throw refusal(`is over the ${most} MB that the server takes.`);
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(refusal("could not be read. It may be a folder, or have been moved."));
    reader.readAsDataURL(file);
  });
}

// An entry of `/v1/models`, with the methods that the view calls.
function served(description) {
  const send = (path, body, signal) => call(path, { model: description.id, ...body }, signal);
  const ask = async (...request) => json(await send(...request));
  return {
    ...description,
    async predict(input, options, signal) {
      const isFile = input instanceof File;
      const inputs = [isFile ? await dataUrlOf(input, description.max_body_mb) : input];
      const [result] = (await ask("v1/predict", { inputs, options }, signal)).results;
      return isFile ? result : withUtf16Offsets(result, input);
    },
    async rank(query, documents, signal) {
      const { results } = await ask("v1/rerank", { query, documents }, signal);
      return results.map((x) => ({ score: x.relevance_score, text: documents[x.index] }));
    },
    async *generate(prompt, signal, onFinish) {
      const response = await send("v1/completions", { prompt, stream: true }, signal);
      for await (const choice of choicesOf(response, onFinish)) yield choice.text;
    },
    async *chat(messages, signal, onFinish) {
      const response = await send("v1/chat/completions", { messages, stream: true }, signal);
      for await (const choice of choicesOf(response, onFinish)) yield choice.delta;
    },
    translateDocument: (text, format, signal) => ask("v1/translate_document", { text, format }, signal),
  };
}

function showChosen() {
  const chosen = models[$("model").selectedIndex];
  if (chosen.id !== shown?.id || chosen.created !== shown.created) showModel(served(chosen));
  shown = chosen;
}

/** The chosen model stays chosen, if the server still has it. */
async function listModels() {
  try {
    models = (await json(await call("v1/models"))).data;
  } catch (error) {
    $("reconnect").hidden = !$("key-form").hidden; // The key's own button asks again too.
    throw error;
  }
  const option = (x) => new Option(`${x.id} (${kindOf(x)})`, x.id, false, x.id === shown?.id);
  $("model").replaceChildren(...models.map(option));
  $("key-form").hidden = $("reconnect").hidden = true;
  $("models").hidden = false;
  showChosen();
}

mount();
onDrop(takeFiles);
$("model").addEventListener("change", showChosen);
$("reconnect").addEventListener("click", () => reporting(listModels));
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(listModels);
});
reporting(listModels);
