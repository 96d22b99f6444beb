// The server's page: it lists the models, and runs the chosen one for view.js through the API.

import { mount, reporting, showModel } from "./view.js";

const $ = (id) => document.getElementById(id);

let models = [];

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal });
  if (response.status === 401) {
    $("key-form").hidden = false;
    throw new Error($("key").value ? "That API key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw refusal((await response.json()).error);
  return response;
}

// The view sends one input at a time, and names its line itself.
function refusal({ message, param }) {
  if (!param?.startsWith("inputs")) return new Error(message);
  const error = new Error(message.replace(/^`inputs\.0`/, "The text"));
  return Object.assign(error, { name: "InputError" });
}

// The choices of a stream of server-sent events.
async function* choicesOf(response, onFinish) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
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
  throw new Error("The reply broke off.");
}

// The server's offsets count code points.
function withUtf16Offsets({ text, entities }) {
  const offsets = [0];
  for (const character of text) offsets.push(offsets.at(-1) + character.length);
  const moved = entities.map((x) => ({ ...x, start: offsets[x.start], end: offsets[x.end] }));
  return { text, entities: moved };
}

// An entry of `/v1/models`, with the methods that the view calls.
function served(description) {
  const send = (path, body, signal) => call(path, { model: description.id, ...body }, signal);
  const ask = async (...request) => (await send(...request)).json();
  return {
    ...description,
    async predict(input, options, signal) {
      const [result] = (await ask("v1/predict", { inputs: [input], options }, signal)).results;
      return result.entities ? withUtf16Offsets(result) : result;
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
      for await (const choice of choicesOf(response, onFinish)) yield choice.delta.content ?? "";
    },
    translateDocument: (text, format, signal) => ask("v1/translate_document", { text, format }, signal),
  };
}

function showChosen() {
  showModel(served(models[$("model").selectedIndex]));
}

async function listModels() {
  models = (await (await call("v1/models")).json()).data;
  $("model").replaceChildren(...models.map(({ id, task }) => new Option(`${id} (${task})`, id)));
  [$("key-form").hidden, $("models").hidden] = [true, false];
  showChosen();
}

mount($("view"));
$("model").addEventListener("change", showChosen);
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(listModels);
});
reporting(listModels);
