// What each kind of model asks for, and what is done with it.
//
// A form has the `label` of its text area, that of a `second` one if it has two, and a function to
// `run`. That gets the `model`, the texts as `text` and `second`, the chosen `format`, `options`
// for `predict`, a `signal`, `onProgress(message)` and `onFinish(reason)`. A form that has `accept`
// asks for files of those types in place of a text, and gets them as `files`.

import { chat } from "./chat.js";
import { FORMATS, translateDocument } from "./documents.js";
import { element } from "./dom.js";
import { addPicture, addTranscript, clock } from "./media.js";
import {
  addAnswer, addCaption, addNotice, addPrediction, addRanked, addResult, addVector, CUT,
} from "./results.js";
import { forPage } from "./wording.js";

/** The formats of a translator's text that are no document. */
export const PLAIN_FORMATS = { lines: "A sentence on each line", whole: "One text, read whole" };

const LINES = { label: "A text on each line", run: predictLines };
const WHOLE = { label: "The text", run: predictWhole };
const DOCUMENT = { label: "The document", run: translateDocument };
const CHAT = { label: "Your message. Enter sends it.", run: chat, isChat: true };
const PAIR = { label: "First text", second: "Second text", run: predictPair };
const RERANK = { label: "Query", second: "Documents, one on each line", run: rerank };
const BY_INPUT = {
  image: { label: "Drop or paste pictures here, or", accept: "image/*", run: predictFiles(addPicture) },
  audio: { label: "Drop a recording here, or", accept: "audio/*,video/*", run: predictFiles(addTranscript) },
};
const BY_TASK = {
  answer: { label: "Question", second: "Context, which holds the answer", run: answer },
  embed: { label: "A text", second: "Texts to compare it with, one on each line", run: compare },
  fill: { ...LINES, label: "A text with [MASK] for each missing word" },
  generate: { label: "A text to continue", run: continueText },
};

/** The options with which a task's `predict` gives what the page shows. */
export const PREDICT_OPTIONS = { classify: { top_k: 10 }, "classify-image": { top_k: 5 } };

/** Its task, or the use of that task that the page makes. */
export function kindOf(model) {
  if (model.reranks) return "rerank";
  if (model.reads_whole) return "text to text";
  return model.task === "generate" && model.chats ? "chat" : model.task;
}

export function formOf(model, format) {
  if (format in FORMATS) return DOCUMENT;
  if (format === "whole") return WHOLE;
  if (kindOf(model) === "chat") return CHAT;
  if (model.reranks) return RERANK;
  return BY_INPUT[model.reads] ?? BY_TASK[model.task] ?? (model.pairs ? PAIR : LINES);
}

/** The lines that are not blank, each with its `number`. */
function linesOf(text) {
  const lines = text.split("\n").map((line, index) => ({ line, number: index + 1 }));
  return lines.filter(({ line }) => line.trim());
}

function predictLines(job) {
  const items = linesOf(job.text).map(({ line, number }) => ({ input: line, name: `Line ${number}` }));
  return predictEach(job, items, "lines", (line, result) => {
    if (items.length > 1 && !result.entities) addCaption(line);
    addPrediction(result);
  });
}

function predictFiles(show) {
  return (job) => {
    const items = job.files.map((file) => ({ input: file, name: file.name }));
    return predictEach(job, items, "files", (file, result) => {
      addCaption(file.name);
      show(file, result);
    });
  };
}

/** An item's `input` that is refused does not stop the others. Its `name` is for the message. */
async function predictEach({ model, options, signal, onProgress, onFinish }, items, noun, show) {
  const failures = [];
  for (const [index, { input, name }] of items.entries()) {
    const working = items.length > 1 ? `Working on ${index + 1} of ${items.length}…` : "Working…";
    const onSeconds = (done, total) => onProgress(`${working} ${clock(done)} of ${clock(total)}`);
    onProgress(working);
    try {
      const result = await model.predict(input, options, signal, onSeconds);
      signal.throwIfAborted();
      show(input, result);
      onFinish(result.finish_reason);
    } catch (error) {
      if (error.name !== "InputError" || signal.aborted) throw error;
      failures.push(`${name}: ${forPage(error.message)}`);
      if (items.length > 1) addResult(failures.at(-1)).classList.add("failure");
    }
  }
  if (failures.length === 1) throw new Error(failures[0]);
  if (failures.length) throw new Error(`${failures.length} ${noun} failed. Their results say why.`);
}

async function predictWhole({ model, text, options, signal, onFinish }) {
  const result = await model.predict(text, options, signal);
  addPrediction(result);
  onFinish(result.finish_reason);
}

async function predictPair(job) {
  if (!job.second.trim()) throw new Error("This model reads two texts. Write the second one too.");
  await predictWhole({ ...job, text: [job.text, job.second] });
}

async function answer({ model, text, second: context, signal }) {
  if (!context.trim()) throw new Error("Write a context too, in which to look for the answer.");
  addAnswer(await model.predict([text, context], {}, signal), context);
}

async function rerank(job) {
  if (!job.second.trim()) throw new Error("Write at least one document to rank for the query.");
  await rank(job, "document", "Relevance to the query, best first");
}

async function compare(job) {
  if (job.second.trim()) await rank(job, "text", "Similarity to the text, closest first");
  else addNotice("To see similarities, write texts to compare it with.");
  addVector((await job.model.predict(job.text, {}, job.signal)).embedding);
}

async function rank({ model, text, second, signal }, noun, caption) {
  const lines = linesOf(second);
  try {
    const ranked = await model.rank(text, lines.map(({ line }) => line), signal);
    addCaption(caption);
    ranked.forEach(addRanked);
  } catch (error) {
    // The model counts the documents that it got, and the reader sees blank lines too.
    const onLine = (_, place) => `the ${noun} on line ${lines[place - 1].number}`;
    throw new Error(error.message.replace(/document (\d+)/i, onLine), { cause: error });
  }
}

async function continueText({ model, text, signal, onFinish }) {
  const box = addResult(element("b", {}, text));
  const finish = (reason) => {
    if (reason === "length") addNotice(CUT);
    onFinish(reason);
  };
  try {
    for await (const piece of model.generate(text, signal, finish)) box.append(piece);
  } catch (error) {
    if (box.childNodes.length === 1) box.remove();
    throw error;
  }
}
