// What is done about a window that the model has read badly, as in `tasks/transcribing.py`.
//
// A reading has the `spans` of `segments.js` and their `text`, its `score`, whether it `isCut` and
// `isTimed`, and as `rest` the frame from which it has left the speech to a next window, if it has.
// It has a `language`, and if they are known, those of the windows `before` and `after` it.

import { runsOf } from "./frames.js";
import { withoutOverlap } from "./segments.js";
import { SHORTEST_PAUSE, Window } from "./windows.js";
import { asOneText, compressionRatio, widthOf } from "./words.js";

const MOST_MENDINGS = 3; // Of one window, each of a part of the last.
const SHORTEST_HALVED_SECONDS = 4; // Of speech.
const LOOPING_RATIO = 2.4; // Text that compresses so well repeats itself, as Whisper's makers found.
const FASTEST_WIDTH_PER_SECOND = 40; // Twice that of quick speech.
const [MOST_SKIPPED_SECONDS, LEAST_REST_SECONDS] = [1.5, 0.25];
const TIME_SLACK = 8; // Frames by which a model's times may be off.
const SHORTEST_CHANGE_SECONDS = 2; // Less speech is too little to tell a language by.
const CHANGE_MARGIN = 0.1; // Of two scores. Whisper's is about 0.3 lower where it translates.

const LOOP = /(.{1,200}?)\1{3,}/gsu;

/**
 * The readings that take this one's place, each with its `window`. `read(window, language)` reads
 * a window again, of which that language is expected.
 */
export async function mended(reading, read, depth = 0) {
  const [kept, windows] = await planFor(reading, depth);
  const [{ language, before, after }, again, rest] = [reading, [], []];
  for (const window of windows) again.push({ ...(await read(window, language)), before, after });
  markNeighbours(...again);
  for (const part of again) rest.push(...(await mended(part, read, depth + 1)));
  return joined(kept, rest);
}

/** Each learns the language of the other's words. */
export function markNeighbours(earlier, later) {
  if (earlier?.spans.length && later?.spans.length) [earlier.after, later.before] = [later.language, earlier.language];
}

/** Whether a reading in a new language stands, against the `other` in the language so far. */
export async function isChange(reading, other) {
  if (reading.window.speechSeconds <= SHORTEST_CHANGE_SECONDS) return false;
  return (await sureness(reading)) > (await sureness(other)) + CHANGE_MARGIN;
}

/** Its score, unless that is high only because it loops or says nothing. */
async function sureness({ spans, isCut, text, score }) {
  return spans.length && !isCut && !(await loops(text)) ? score : -Infinity;
}

const loops = async (text) => (await compressionRatio(text)) > LOOPING_RATIO;

/** If the model said that it stopped where there is no pause, it may have written further. */
function joined(kept, rest) {
  if (!(kept.length && rest.length)) return [...kept, ...rest];
  const [earlier, [first, ...others]] = [kept.at(-1), rest];
  const [before, after] = [earlier.window.frames.slice(-SHORTEST_PAUSE), first.window.frames.slice(0, SHORTEST_PAUSE)];
  const hasPause = new Window([...before, ...after]).pauses().some(([start, stop]) => stop - start >= SHORTEST_PAUSE);
  const spans = hasPause ? first.spans : withoutOverlap(earlier.text, first.spans);
  return [...kept, { ...first, spans, text: asOneText(spans.map(({ text }) => text)) }, ...others];
}

/** What is kept of a reading, and the windows after that which must be read again. */
async function planFor(reading, depth) {
  const { window, text, rest } = reading;
  const isLooping = await loops(text);
  const isDense = widthOf(text) > FASTEST_WIDTH_PER_SECOND * Math.max(window.speechSeconds, 1);
  const isBroken = reading.isCut || (isLooping && isDense);
  if (depth < MOST_MENDINGS) {
    // Speech may truly repeat itself, and a sound that is taken for speech may have no words.
    const isDoubtful = !depth && (isLooping || (reading.isTimed && skips(window.slice(0, rest), reading)));
    // Where the language changes between two windows, either may hold both languages.
    const isMixed = [reading.before, reading.after].some((code) => code && code !== reading.language);
    if ((isBroken || isDoubtful || isMixed) && window.speechSeconds > SHORTEST_HALVED_SECONDS) {
      return [[], window.halves().filter(({ spoken }) => spoken.length)];
    }
    if (rest && window.slice(rest).speechSeconds > LEAST_REST_SECONDS && !isBroken) {
      const cut = window.bestCut(Math.max(rest - TIME_SLACK, 1), rest + TIME_SLACK);
      const later = window.slice(cut);
      if (later.speechSeconds > LEAST_REST_SECONDS) return [[{ ...reading, window: window.slice(0, cut) }], [later]];
    }
  }
  return [[isBroken ? withoutLoop(reading) : reading], []];
}

/** Whether a stretch of speech lies outside all of the reading's times. */
function skips(window, { spans }) {
  const isOutside = Array(window.length).fill(true);
  for (const { start, stop } of spans) isOutside.fill(false, Math.max(start - TIME_SLACK, 0), stop + TIME_SLACK);
  return runsOf(isOutside).some((run) => window.slice(...run).speechSeconds > MOST_SKIPPED_SECONDS);
}

/** Up to the end of the loop's first round. */
function withoutLoop(reading) {
  const { text, window, isCut } = reading;
  const [loop] = [...text.matchAll(LOOP)].sort((a, b) => b[0].length - a[0].length);
  if (!loop || loop[0].length < text.length / 3) return reading;
  const kept = text.slice(0, loop.index + loop[1].length) + (isCut ? "" : text.slice(loop.index + loop[0].length));
  return { ...reading, text: asOneText([kept]), spans: [{ text: kept, start: 0, stop: window.length }] };
}
