// How results are shown.

import { $, count, element } from "./dom.js";

export const CUT = "Cut off at the model's length limit.";
const CHARACTERS_AROUND_ANSWER = 150;

const urls = [];

export const notice = (text) => element("p", { className: "notice" }, text);

export function addResult(...children) {
  return $("results").appendChild(element("div", { className: "result", dir: "auto" }, ...children));
}

export function addNotice(text) {
  $("results").append(notice(text));
}

/** A line that says what the next results are, or what they are for. */
export function addCaption(text) {
  $("results").append(element("p", { className: "hint source", dir: "auto" }, text));
}

/** An address for a Blob, which lasts until the results are cleared. */
export function temporaryUrl(blob) {
  urls.push(URL.createObjectURL(blob));
  return urls.at(-1);
}

export function clearResults() {
  for (const url of urls.splice(0)) URL.revokeObjectURL(url);
  $("results").replaceChildren();
}

/** A result of `predict` is shown by the fields that it has, so a new task needs nothing here. */
export function addPrediction(result) {
  addResult(...shown(result));
  if (result.entities?.length === 0) addNotice("No entity was found.");
  if (result.finish_reason === "length") addNotice(CUT);
}

function shown(result) {
  if (result.entities) return withEntities(result);
  if (result.masks) return result.masks.length ? result.masks.flatMap(maskRows) : ["No [MASK] to fill"];
  if (result.labels) return labelRows(result.labels);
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

export const labelRows = (labels) => (labels.length ? labels.map(classRow) : ["No label"]);

function classRow({ label, score }) {
  const meter = element("meter", { value: score, ariaLabel: label });
  const cells = [element("span", {}, label), meter, element("span", {}, percent(score))];
  return element("div", { className: "class" }, ...cells);
}

function maskRows(fillings, index) {
  const rows = fillings.map(({ text, score }) => classRow({ label: text, score }));
  return [element("b", {}, `Mask ${index + 1}`), ...rows];
}

/** With its score, and its place in the context. */
export function addAnswer({ text, start, end, score }, context) {
  addCaption("The answer, and how sure the model is of it");
  const box = addResult(classRow({ label: text || "No answer", score }));
  if (!text) return;
  // Each end of the excerpt gives up the word that it cuts.
  const [from, to] = [Math.max(start - CHARACTERS_AROUND_ANSWER, 0), end + CHARACTERS_AROUND_ANSWER];
  let [before, after] = [context.slice(from, start), context.slice(end, to)];
  if (from > 0) before = before.replace(/^(\S*\s|[\udc00-\udfff])?/, "… ");
  if (to < context.length) after = after.replace(/(\s\S*|[\ud800-\udbff])?$/, " …");
  const mark = element("mark", {}, context.slice(start, end));
  box.append(element("p", { className: "excerpt", dir: "auto" }, before, mark, after));
}

export function addRanked({ score, text }) {
  const number = element("b", {}, Number.isFinite(score) ? score.toFixed(3) : "None");
  addResult(number, " ", element("span", { dir: "auto" }, text)).classList.add("ranked");
}

export function addVector(vector) {
  const summary = element("summary", {}, `The text's vector, of ${count(vector.length)} numbers`);
  const numbers = element("p", {}, vector.map((x) => x.toFixed(4)).join(", "));
  addResult(element("details", { className: "vector" }, summary, numbers));
}
