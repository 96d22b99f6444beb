// From a window's text to segments of subtitle length, as in `tasks/segmenting.py`.
//
// A span is a part of a window's `text`, with the frames at which the model says that it is spoken:
// from `start` to `stop`.

import { clamped, FRAME_SECONDS, framesIn, percentile } from "./frames.js";
import { SHORTEST_PAUSE } from "./windows.js";
import { asOneText, matches, widthOf, wordsOf } from "./words.js";

const MOST_SECONDS = 7; // Of a segment.
const MOST_WIDTH = 80; // Two lines of 42 columns, which are seldom equal.
const REACH_SECONDS = 1; // By how much a model's time may be off.
const LONGEST_PAUSE_SECONDS = 1.5; // Within a segment.
const CLEAR_PAUSE_SECONDS = 0.5;

const SENTENCE_END = /(?<!\b[A-Z])(?<!\b[MD]r)(?<!\bMrs)[.!?…。！？؟।][^\p{L}\p{N}_]*$/u;
const CLAUSE_END = /[,;:、，；：،–—][^\p{L}\p{N}_]*$/u;

export const inMilliseconds = (seconds) => Math.round(1000 * seconds) / 1000;

/** They hold all of the words, and do not overlap. */
export function segmentsOf(window, spans) {
  const segments = [];
  for (const [index, place] of placesOf(window, spans).entries()) {
    let [first, ...others] = split(wordsOf(spans[index].text), window.slice(...place));
    if (segments.length && goesOn(segments.at(-1), first)) {
      const { start, text } = segments.pop();
      first = { start, end: first.end, text: asOneText([text, first.text]) };
    }
    segments.push(first, ...others);
  }
  return segments;
}

/** Whether the text of this whole window needs no times but those of its speech. */
export function isOneSegment(window, text) {
  return fits(wordsOf(text), window.trimmed());
}

/** A window's text as spans, with the times of another reading of that window. */
export function timedLike(text, timed, length) {
  const [words, others] = [wordsOf(text), timed.map((span) => wordsOf(span.text))];
  const places = matches(others.flat().map(bare), words.map(bare));
  const breaks = new Map([[0, 0]]); // From a word to the frame at which it begins.
  for (let index = 1, first = 0; index < timed.length; index++) {
    first += others[index - 1].length;
    const place = places.get(first) ?? places.get(first - 1) + 1;
    if (place >= 0 && !breaks.has(place)) breaks.set(place, timed[index].start);
  }
  const edges = [...breaks.set(words.length, length)];
  return edges.slice(1).map(([end, stop], index) => {
    const [first, start] = edges[index];
    return { text: words.slice(first, end).join(""), start, stop };
  });
}

/** Without their first words, if the text before them ends in those. */
export function withoutOverlap(earlier, [first, ...others]) {
  if (!first) return [];
  const [words, before] = [wordsOf(first.text), wordsOf(earlier).map(bare)];
  const isRepeated = (_, index) => `${words.slice(0, index + 1).map(bare)}` === `${before.slice(-index - 1)}`;
  const text = words.slice(words.findLastIndex(isRepeated) + 1).join("");
  return text ? [{ ...first, text }, ...others] : others;
}

const bare = (word) => word.replace(/[^\p{L}\p{N}_]/gu, "").toLowerCase();

/** The frames of each. A model's time is taken for a nearby pause, above all at a full stop. */
function placesOf(window, spans) {
  const middles = [...spans.map((span) => middleOf(window, span)), window.length];
  let [done, reach] = [0, REACH_SECONDS];
  return spans.map((span, index) => {
    const start = clamped(atPause(window, span.start, reach, done, middles[index]), done, window.length - 1);
    const firstSpoken = window.spoken.find((frame) => frame >= start) ?? start;
    reach = REACH_SECONDS * Math.max(finality(span.text), 0.3);
    const stop = atPause(window, span.stop, reach, Math.max(middles[index], firstSpoken + 1), middles[index + 1]);
    done = Math.max(stop, start + 1);
    return [start, done];
  });
}

/** Whether the model has parted them in the middle of a phrase, and they fit into one. */
function goesOn(first, second) {
  const isNear = second.start - first.end < SHORTEST_PAUSE * FRAME_SECONDS;
  const isShort = second.end - first.start <= MOST_SECONDS && widthOf(first.text + second.text) < MOST_WIDTH;
  return !finality(first.text) && isNear && isShort;
}

/** How likely a pause is after it: 1 for the end of a sentence, and less for a comma. */
function finality(text) {
  return SENTENCE_END.test(text) ? 1 : 0.6 * CLAUSE_END.test(text);
}

/** That of its speech, if it has any. */
function middleOf(window, { start, stop }) {
  const { spoken } = window.slice(start, stop);
  return start + Math.trunc(spoken.length ? percentile(spoken, 50) : Math.max(stop - start, 0) / 2);
}

/**
 * The middle of a pause that touches the range from `first` to `last`, or else `frame`. A clear
 * pause may be `reach` seconds away.
 */
function atPause(window, frame, reach, first, last) {
  const clear = framesIn(CLEAR_PAUSE_SECONDS);
  const edges = [[-clear, 0], [window.length, window.length + clear]];
  let [best, bestWorth] = [frame, 0];
  for (const [start, stop] of [...window.pauses(), ...edges]) {
    const distance = Math.max(start - frame, frame - stop, 0) * FRAME_SECONDS;
    const worth = reach * clearness(window, start, stop) - distance;
    const isCandidate = stop - start >= SHORTEST_PAUSE && stop >= first && start <= last;
    if (isCandidate && worth > bestWorth) [best, bestWorth] = [(start + stop) >> 1, worth];
  }
  return clamped(best, 0, window.length);
}

/** Up to 1, by a pause's length, and more if it cannot lie within a segment. */
function clearness({ frames }, start, stop) {
  const isInner = start > 0 && stop < frames.length;
  if (isInner && frames[stop].time - frames[start].time > LONGEST_PAUSE_SECONDS) return 1.5;
  return Math.min(((stop - start) * FRAME_SECONDS) / CLEAR_PAUSE_SECONDS, 1);
}

/** The places in `spoken` of the frames that follow a pause which no segment may hold. */
function afterLongPauses({ frames, spoken }) {
  const isFar = (i) => i && frames[spoken[i]].time - frames[spoken[i - 1]].time > LONGEST_PAUSE_SECONDS;
  return [...spoken.keys()].filter(isFar);
}

function fits(words, window) {
  if (words.length < 2 || window.length < 2) return true;
  const seconds = window.frames.at(-1).time - window.frames[0].time;
  const isShort = widthOf(words.join("").trim()) <= MOST_WIDTH && seconds < MOST_SECONDS - FRAME_SECONDS;
  return isShort && !afterLongPauses(window).length;
}

function split(words, given) {
  const window = given.trimmed();
  if (fits(words, window)) {
    const start = window.frames[0].time;
    const end = Math.min(window.frames.at(-1).time + FRAME_SECONDS, start + MOST_SECONDS);
    return [{ start: inMilliseconds(start), end: inMilliseconds(end), text: asOneText([words.join("")]) }];
  }
  const rest = withoutStraySound(window);
  if (rest) return split(words, rest);
  const [count, frame] = bestBreak(words, window);
  return [...split(words.slice(0, count), window.slice(0, frame)), ...split(words.slice(count), window.slice(frame))];
}

/** The rest, if it begins or ends with a sound that is too short for a word and far off. */
function withoutStraySound(window) {
  const [{ spoken }, gaps] = [window, afterLongPauses(window)];
  if (gaps[0] < SHORTEST_PAUSE) return window.slice(spoken[gaps[0]]);
  if (spoken.length - gaps.at(-1) < SHORTEST_PAUSE) return window.slice(0, spoken[gaps.at(-1) - 1] + 1);
  return null;
}

/**
 * The words before it, and its frame. Words are taken to share the time of speech by their widths.
 * A break is good if it is at a pause where that puts the end of a word, above all of a sentence,
 * and near the middle.
 */
function bestBreak(words, window) {
  const spoken = totals(window.speaking.map((isSpeech) => Number(isSpeech || !window.spoken.length)));
  const widths = totals(words.map(widthOf));
  const pauses = window.pauses().filter(([start, stop]) => start && stop - start >= SHORTEST_PAUSE);
  let best = { worth: -Infinity };
  for (let count = 1; count < words.length; count++) {
    const [mark, share] = [finality(words[count - 1]), widths[count - 1] / widths.at(-1)];
    const imbalance = (2 * share - 1) ** 2;
    const reached = spoken.filter((total) => total <= share * spoken.at(-1)).length;
    const choices = [{ worth: mark / 2 - imbalance, frame: clamped(reached, 1, window.length - 1) }];
    for (const [start, stop] of pauses) {
      const offSeconds = Math.abs(share * spoken.at(-1) - spoken[start]) * FRAME_SECONDS;
      const worth = clearness(window, start, stop) + mark - offSeconds - imbalance;
      choices.push({ worth, frame: (start + stop) >> 1 });
    }
    for (const choice of choices) if (choice.worth >= best.worth) best = { ...choice, count };
  }
  return [best.count, best.frame];
}

function totals(numbers) {
  let total = 0;
  return numbers.map((number) => (total += number));
}
