// The sentences of a plain text, as `documents/sentences.py` and `plain.py` find them. Python asks a
// library for their ends. The rules here are those of a SavedModel's, in `signatures/sentences.py`.

import { strip, stripStart } from "./patterns.js";

const TITLES = "Capt|Col|Dr|Fr|Gen|Gov|Hon|Hr|Lt|Mlle|Mme|Mrs?|Ms|Mt|Prof|Rep|Rev|Sen|Sgt|Sra?|St|vgl|vs";
const BEFORE_NUMBERS = /\b(?:[Aa]rt|ca|[Ff]ig|[Nn][or]|pp|[Vv]ol|Jan|Feb|Mar|Apr|Aug|Sept?|Oct|Nov|Dec)\.$/;
const ORDINAL = String.raw`(?:[Dd](?:er|ie|as|e[mns])|[Ii]m|[Zz]u[mr]|vom|beim|(?<!\bI )[Aa]m) \d\d?`;
const NO_END = new RegExp(
  String.raw`(?<![\p{L}\p{N}'’])(?:${TITLES}|${ORDINAL}|\p{L}(?:\.\p{L})+|[A-HJ-Z])\.$`,
  "u",
);
// After a whole word, a sentence may begin in lower case. These are none.
const ABBREVIATIONS =
  "al|approx|ave|avg|bros|bspw|bzgl|bzw|ca|cf|co|corp|dept|env|esp|est|etc|evtl|excl|ft|ggf|govt|" +
  "hrs?|inc|incl|inkl|jr|lbs?|ltd|max|min|mio|misc|mrd|num|oz|resp|sec|sog|sq|sr|tbsp|tsp|usw|viz";
const ABBREVIATION = new RegExp(String.raw`\b(?:${ABBREVIATIONS})\.$`, "i");
const AFTER_WORD = /[A-Za-zÀ-ɏ]{2}(?:\.|[!?]+)$/;
const END = /(?<![.!?])[.!?][.!?"'”’»)]*(?=\s+["'“‘„«(¿¡]*([\p{L}\p{N}]))|[。！？؟।]+[”」』]*/gu;

const MARGIN = /^[\s>]*((?:[-*+•–]|#+|\(?\d{1,3}[.)]|\(?[a-z]\))\s+)?/;
const COLUMN_GAP = /((?<!\s)\s*\t\s*| {3,})/;
const FULL_SHARE = 0.7; // Of its paragraph's width. A shorter line was ended on purpose.
const LEAST_WRAPPING_WIDTH = 40;

/** A text's sentences, with what stands before, between and after them. */
export function splitSentences(text) {
  const pieces = [""];
  const body = withPythonsSpaces(strip(text));
  const runs = /[\t\r\n]/.test(body) ? runsOfLines(body) : ["", body];
  for (const [index, run] of runs.entries()) {
    const cuts = [0, ...(index % 2 ? sentenceEnds(run) : []), run.length];
    for (const part of cuts.slice(1).map((end, i) => run.slice(cuts[i], end))) {
      if (index % 2 && /\p{L}/u.test(part)) {
        const [sentence, start] = [strip(part), part.length - stripStart(part).length];
        pieces.push(pieces.pop() + part.slice(0, start), sentence, part.slice(start + sentence.length));
      } else {
        pieces.push(pieces.pop() + part);
      }
    }
  }
  const isOne = pieces.length === 1 || (pieces.length === 3 && !pieces[0] && !pieces[2]);
  if (isOne) return ["", text, ""];
  const original = strip(text);
  let end = 0;
  return pieces.map(({ length }) => original.slice(end, (end += length)));
}

/** A text of the same length, in which `\s` and `trimEnd` find what Python takes for white space. */
function withPythonsSpaces(text) {
  return text.replace(/[\x1c-\x1f\x85]/g, "\u2003").replaceAll("\ufeff", "\u200b");
}

/** Whether a text of several sentences came back with fewer, and at under half its length. */
export function isFarShorter(source, translation) {
  if (2 * translation.length >= source.length) return false;
  return sentenceEnds(translation).length < sentenceEnds(source).length;
}

/** Where each sentence but the last ends. */
function sentenceEnds(text) {
  const hasCapitals = text !== text.toLowerCase();
  const ends = [];
  for (const { 0: marks, 1: next = "", index } of text.matchAll(END)) {
    const end = index + marks.length;
    const before = text.slice(Math.max(end - 16, 0), end);
    const isAbbreviation = NO_END.test(before) || (/\d/.test(next) && BEFORE_NUMBERS.test(before));
    const goesOn = /\p{Ll}/u.test(next) && (AFTER_WORD.test(before) ? ABBREVIATION.test(before) : hasCapitals);
    if (!isAbbreviation && !goesOn && end < text.length) ends.push(end);
  }
  return ends;
}

/** In turns: what no sentence runs across, and the text between. */
function runsOfLines(text) {
  const runs = [""];
  const add = (part, isText) => {
    if (runs.length % 2 === Number(isText)) runs.push(part);
    else runs.push(runs.pop() + part);
  };
  for (const [index, paragraph] of text.split(/((?<!\s)\s*?(?:\r\n|\r(?!\n)|\n)\s*[\r\n])/).entries()) {
    if (index % 2) add(paragraph, false);
    else addParagraph(paragraph.split(/(\r\n|\r|\n)/), add);
  }
  return runs;
}

function addParagraph(linesAndEnds, add) {
  const lines = linesAndEnds.filter((_, index) => index % 2 === 0);
  const width = lines.reduce((most, line) => Math.max(most, line.trimEnd().length), 0);
  const isProse = width >= LEAST_WRAPPING_WIDTH || /[.!?"”。！？]$/.test(lines.at(-1).trimEnd());
  let [previous, pending] = ["", ""];
  for (const [index, line] of lines.entries()) {
    const [margin, item] = line.match(MARGIN);
    const content = line.slice(margin.length).trimEnd();
    const cells = content.split(COLUMN_GAP);
    const isFull = isProse && previous.length >= FULL_SHARE * width;
    const goesOn = isFull || previous.endsWith(",") || /^\p{Ll}/u.test(content);
    add(pending + margin, Boolean(previous && content && goesOn && !item && cells.length === 1));
    for (const [place, cell] of cells.entries()) add(cell, place % 2 === 0);
    previous = content && cells.length === 1 ? line.trimEnd() : "";
    pending = line.slice(margin.length + content.length) + (linesAndEnds[2 * index + 1] ?? "");
  }
  add(pending, false);
}
