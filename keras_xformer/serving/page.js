// Tries the server's models. Every text enters the page as a text node, never as markup.

const $ = (id) => document.getElementById(id);
const VECTOR_NUMBERS_SHOWN = 8;

let models = [];
let messages = [];
let running = null; // The AbortController of the request that is under way.

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  if ($("key").value) headers.Authorization = `Bearer ${$("key").value}`;
  const options = body ? { method: "POST", body: JSON.stringify(body) } : {};
  const response = await fetch(path, { ...options, headers, signal });
  if (response.status === 401) {
    $("key-form").hidden = false;
    throw new Error($("key").value ? "That API key is wrong." : "This server needs its API key.");
  }
  if (!response.ok) throw new Error((await response.json()).error.message);
  return response;
}

// The choices of a stream of server-sent events.
async function* choicesOf(response) {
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
    }
  }
  throw new Error("The reply broke off.");
}

function withEntities({ text, entities }) {
  const characters = Array.from(text); // Offsets count code points.
  const parts = [];
  let done = 0;
  for (const { start, end, label, score } of entities) {
    const mark = element("mark", { title: percent(score) }, characters.slice(start, end).join(""));
    mark.dataset.label = label;
    parts.push(characters.slice(done, start).join(""), mark);
    done = end;
  }
  return [...parts, characters.slice(done).join("")];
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

// A result is shown by the fields that it has, so a new task needs nothing here.
function shown(result) {
  if (result.entities) return withEntities(result);
  if (result.text === "" && "start" in result) return ["No answer"];
  if (result.masks) return result.masks.map(maskRows);
  if (result.labels) return result.labels.map(classRow);
  if (result.embedding) {
    const first = result.embedding.slice(0, VECTOR_NUMBERS_SHOWN).map((x) => x.toFixed(3));
    return [`${result.embedding.length} numbers: ${first.join(" ")} …`];
  }
  return [String(result.text ?? result.value ?? JSON.stringify(result))];
}

async function predict(model, text, signal) {
  const lines = text.split("\n").filter((line) => line.trim());
  if (model.pairs && lines.length !== 2) throw new Error("Give two texts, one on each line.");
  const body = { model: model.id, inputs: model.pairs ? [lines] : lines, options: model.page_options };
  const { results } = await (await call("v1/predict", body, signal)).json();
  const boxes = results.map((x) => element("div", { className: "result", dir: "auto" }, ...shown(x)));
  $("results").replaceChildren(...boxes);
}

async function rank(model, text, signal) {
  const [query, ...documents] = text.split("\n").filter((line) => line.trim());
  if (!documents.length) return predict({ ...model, pairs: false }, text, signal);
  const { results } = await (await call("v1/rerank", { model: model.id, query, documents }, signal)).json();
  const boxes = results.map(({ index, relevance_score }) => {
    const score = element("b", {}, `${relevance_score.toFixed(3)} `);
    return element("div", { className: "result", dir: "auto" }, score, documents[index]);
  });
  $("results").replaceChildren(...boxes);
}

async function continueText(model, prompt, signal) {
  const response = await call("v1/completions", { model: model.id, prompt, stream: true }, signal);
  const box = element("div", { className: "result", dir: "auto" }, element("b", {}, prompt));
  $("results").replaceChildren(box);
  for await (const choice of choicesOf(response)) box.append(choice.text);
}

async function chat(model, content, signal) {
  const asked = [...messages, { role: "user", content }];
  const body = { model: model.id, messages: asked, stream: true };
  const response = await call("v1/chat/completions", body, signal);
  const reply = { role: "assistant", content: "" };
  const box = element("div", { className: "assistant", dir: "auto" });
  messages = [...asked, reply];
  $("text").value = "";
  $("conversation").append(element("div", { className: "user", dir: "auto" }, content), box);
  for await (const choice of choicesOf(response)) {
    box.textContent = reply.content += choice.delta.content ?? "";
    $("form").scrollIntoView({ block: "nearest" });
  }
}

async function reporting(work) {
  $("error").textContent = "";
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") $("error").textContent = error.message;
  }
}

const chosenModel = () => models[$("model").selectedIndex];

async function run(event) {
  event.preventDefault();
  const [model, text] = [chosenModel(), $("text").value];
  if (running || !text.trim()) return;
  running = new AbortController();
  [$("run").disabled, $("stop").hidden] = [true, false];
  const action = model.chats ? chat : model.generates ? continueText : model.reranks ? rank : predict;
  await reporting(() => action(model, text, running.signal));
  running = null;
  [$("run").disabled, $("stop").hidden] = [false, true];
}

function hintFor(model) {
  if (model.chats) return "Your message. Enter sends it.";
  if (model.generates) return "A text to continue";
  if (model.reranks) return "A query, and then a document on each line";
  return model.page_hint ?? (model.pairs ? "Two texts, one on each line" : "A text on each line");
}

function startAgain() {
  running?.abort();
  messages = [];
  for (const id of ["conversation", "results", "error"]) $(id).replaceChildren();
  const model = chosenModel();
  $("hint").textContent = hintFor(model);
  $("run").textContent = model.chats ? "Send" : "Run";
  $("clear").hidden = !model.chats;
}

async function listModels() {
  models = (await (await call("v1/models")).json()).data;
  $("model").replaceChildren(...models.map(({ id, task }) => new Option(`${id} (${task})`, id)));
  [$("key-form").hidden, $("models").hidden] = [true, false];
  startAgain();
}

$("form").addEventListener("submit", run);
$("model").addEventListener("change", startAgain);
$("clear").addEventListener("click", startAgain);
$("stop").addEventListener("click", () => running?.abort());
$("text").addEventListener("keydown", (event) => {
  const isSend = event.key === "Enter" && !event.shiftKey && !event.isComposing;
  if (isSend && chosenModel().chats) run(event);
});
$("key-form").addEventListener("submit", (event) => {
  event.preventDefault();
  reporting(listModels);
});
reporting(listModels);
