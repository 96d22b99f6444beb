// One sentence on its way through a model, as in `documents/phrases.py`. The model reads a stand-in
// for each kept span. If it loses one, the sentence is translated in parts.

import { strip } from "./patterns.js";
import { freeNames } from "./protecting.js";

const UNSPACED = String.raw`[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]`;
const SPACED_ALPHANUMERIC = new RegExp(String.raw`^(?!${UNSPACED})[\p{L}\p{N}]$`, "u");
const SPACED_WORD = new RegExp(String.raw`^(?:(?!${UNSPACED})\p{L}){3}$`, "u");
const GAP = new RegExp(` |(?<=${UNSPACED})(?=${UNSPACED})`, "g");
const AFTER_URL = /^(?:[^\p{L}\p{N}_/#&=%~+@$-]*(?:\s|$)|[^\x00-\x7f])/u;

const isSpan = ({ kind }) => kind === "kept" || kind === "symbol";
const isBreak = ({ kind }) => kind === "break";
const textOf = (units) => units.map((unit) => unit.text).join("");
const sourceOf = (units) => units.map((unit) => unit.source).join("");

/** With one space for each run of spaces and control characters, and none at the ends. */
export function oneLine(text) {
  return strip(text.replace(/[ \x00-\x1f\x7f-\x9f\u2028\u2029\ufeff]+/g, " "));
}

/**
 * The translation of `Protector.units`. `translate` gives that of a text, or null for one that came
 * back as it was.
 */
export function translateUnits(units, translate, protector) {
  async function phrase(all) {
    const [start, end] = core(all);
    const [own, before, after] = [all.slice(start, end), all.slice(0, start), all.slice(end)];
    return sourceOf(before) + (await inside(own)) + sourceOf(after);
  }

  async function inside(own) {
    if (!own.some(({ kind, text }) => kind === "text" && /\p{L}/u.test(text))) return sourceOf(own);
    if (protector.canSpell(textOf(own.filter(isSpan)))) {
      const text = oneLine(textOf(own));
      const translation = await translate(text);
      if (translation === null) return sourceOf(own);
      const result = filled(own, tidied(translation, text));
      if (result !== null) return result;
    }
    const parts = takenApart(own);
    let result = parts.length ? "" : sourceOf(own);
    for (const part of parts) result += Array.isArray(part) ? await phrase(part) : part.source;
    return result;
  }

  return phrase(withStandIns(units));
}

/** Spans that touch are joined. Against a word, a stand-in has a space. */
function withStandIns(units) {
  const groups = [];
  for (const unit of units) {
    if (groups.length && isSpan(unit) === isSpan(groups.at(-1)[0])) groups.at(-1).push(unit);
    else groups.push([unit]);
  }
  const names = freeNames(textOf(units));
  const space = (letters = []) => (SPACED_WORD.test(textOf(letters)) ? " " : "");
  return groups.flatMap((run, index) => {
    if (!isSpan(run[0])) return run;
    const [before, after] = [groups[index - 1]?.slice(-3), groups[index + 1]?.slice(0, 3)];
    const kind = run.some((unit) => unit.kind === "kept") ? "kept" : "symbol";
    return { kind, source: sourceOf(run), text: space(before) + names.next().value + space(after) };
  });
}

/** What is at a phrase's ends and is no word stays there, and the model does not see it. */
function core(units) {
  const counts = ({ kind, text }) => kind === "kept" || (kind === "text" && text !== " ");
  const start = units.findIndex((unit) => counts(unit) && !/^[.,;:!?)。，、]$/.test(unit.text));
  return start < 0 ? [0, 0] : [start, units.findLastIndex(counts) + 1];
}

/** At its spans, or else at its line breaks, or else in halves: runs, and the units between. */
function takenApart(units) {
  const isCut = [isSpan, isBreak].find((test) => units.some(test));
  if (isCut) {
    const parts = [[]];
    for (const unit of units) {
      if (isCut(unit)) parts.push(unit, []);
      else parts.at(-1).push(unit);
    }
    return parts;
  }
  const spaces = units.flatMap(({ text }, index) => (text === " " ? [index] : []));
  const middle = spaces[spaces.length >> 1];
  return spaces.length ? [units.slice(0, middle), units.slice(middle)] : [];
}

/** A model ends a heading or a fragment with a full stop, as if it were a sentence. */
function tidied(given, source) {
  const translation = oneLine(given);
  if (!/[\p{L}\p{N}]$/u.test(source) || translation.endsWith("..")) return translation;
  return strip(translation.replace(/\.$/, "").replace(/。$/, ""));
}

/** The translation with its spans and line breaks, or null if they cannot be placed. */
function filled(units, text) {
  const [source, places] = [textOf(units), []];
  for (const unit of units.filter(isSpan)) {
    const pattern = new RegExp(unit.text.replace(/\d\b/, "$&(?!\\d)").replaceAll(" ", " ?"), "g");
    const [found, [original]] = [[...text.matchAll(pattern)], [...source.matchAll(pattern)]];
    if (found.length !== 1 || !original || isGlued(found[0], original, unit)) return null;
    const [{ 0: name, index }] = found;
    if (index < places.at(-1)?.[0]) return null;
    places.push([index, index + name.length, unit]);
  }
  const breaks = placedBreaks(units, text, places);
  if (!text || !breaks) return null;
  let [result, done] = ["", 0];
  for (const [start, end, unit] of [...places, ...breaks].sort((a, b) => a[0] - b[0] || a[1] - b[1])) {
    result += text.slice(done, start) + unit.source;
    done = end;
  }
  return result + text.slice(done);
}

/** Whether the model has put something against a stand-in that would become part of its span. */
function isGlued(found, original, { text: name, source }) {
  function neighbours({ 0: match, index, input }) {
    const [before, rest] = [input[index - 1] ?? "", input.slice(index + match.length)];
    return [
      !name.startsWith(" ") && SPACED_ALPHANUMERIC.test(before),
      !name.endsWith(" ") && SPACED_ALPHANUMERIC.test(rest.slice(0, 1)),
      /:\/\/|www\.|@/.test(source) && !AFTER_URL.test(rest),
    ];
  }
  const then = neighbours(original);
  return neighbours(found).some((now, index) => now && !then[index]);
}

/** Each line break takes the space that is as far into the text as it was into the source. */
function placedBreaks(units, text, spans) {
  let read = 0;
  const wanted = units.map((unit) => [(read += unit.text.length), unit]).filter(([, x]) => isBreak(x));
  const gaps = Array.from(text.matchAll(GAP), ({ 0: gap, index }) => [index, index + gap.length]).filter(
    ([index]) => !spans.some(([start, end]) => start <= index && index < end),
  );
  if (gaps.length < wanted.length) return null;
  let first = 0;
  return wanted.map(([end, unit], index) => {
    const free = gaps.slice(first, gaps.length - (wanted.length - index - 1));
    const distances = free.map((gap) => Math.abs(gap[1] - (end * text.length) / read));
    first += distances.indexOf(Math.min(...distances)) + 1;
    return [...gaps[first - 1], unit];
  });
}
