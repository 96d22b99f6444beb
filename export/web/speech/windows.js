// Cutting a recording at its pauses, as in `inputs/audio_windows.py`. Lengths are in frames.

import { argmax } from "../numbers.js";
import { FRAME_SECONDS, levelsOf, runsOf, widened } from "./frames.js";
import { speakingIn } from "./voice.js";

export const SHORTEST_PAUSE = 5; // A gap within a word, as before a "t", is shorter.
const MARGIN = 12; // What is kept of a long pause, at each of its ends.
const CLIP_MARGIN = 1;
const CLEAR_DEPTH = 8; // A cut that is so far from any speech is as good as any.
const BLOCK = 1000; // Heard at once.
const FULLEST = 0.945; // Whisper leaves speech that is closer to a window's end to the next window.
const LEAST_STRETCH = 900; // A model's clips are cut out of stretches of this length.

/** Frames of a recording, in their order. The middle of a long pause may be missing. */
export class Window {
  /** Each frame has its `samples`, its `level`, its `time` in seconds and whether it is `speaking`. */
  constructor(frames) {
    this.frames = frames;
    this.length = frames.length;
    this.speaking = frames.map((frame) => frame.speaking);
    this.spoken = [...frames.keys()].filter((index) => frames[index].speaking);
    this.speechSeconds = this.spoken.length * FRAME_SECONDS;
  }

  get samples() {
    const samples = new Float32Array(sampleCount(this.frames));
    this.frames.forEach((frame, index) => samples.set(frame.samples, index * this.frames[0].samples.length));
    return samples;
  }

  slice(start, stop) {
    return new Window(this.frames.slice(start, stop));
  }

  /** From its first speech to its last, with so many frames around. */
  trimmed(margin = 0) {
    if (!this.spoken.length) return this;
    return this.slice(Math.max(this.spoken[0] - margin, 0), this.spoken.at(-1) + 1 + margin);
  }

  /** The start and stop of each run of frames without speech. */
  pauses() {
    return runsOf(this.speaking.map((isSpeech) => !isSpeech));
  }

  /** The frame in this range that is deepest in a pause or, with no pause, the quietest. */
  bestCut(first, last, prefersLate = false) {
    const near = Array.from({ length: CLEAR_DEPTH }, (_, reach) => widened(this.speaking, reach));
    const levels = widened(this.frames.map(({ level }) => level), 1);
    const [lowest, highest] = [Math.min(...levels), Math.max(...levels)];
    const length = Math.min(last, this.length - 1) + 1 - first;
    const worths = Array.from({ length }, (_, index) => {
      const depth = near.filter((marks) => !marks[first + index]).length;
      const quietness = (highest - levels[first + index]) / (highest - lowest + 1); // It breaks ties.
      return depth * (prefersLate && index ? 1 + 3 * (index / (length - 1)) ** 3 : 1) + quietness;
    });
    return first + argmax(worths);
  }

  /** Cut at the best place near its middle. */
  halves() {
    const cut = this.bestCut(Math.max(this.length >> 2, 1), (3 * this.length) >> 2);
    return [this.slice(0, cut), this.slice(cut)];
  }
}

const sampleCount = (frames) => frames.reduce((sum, { samples }) => sum + samples.length, 0);

/**
 * Each `window` that holds speech, with whether it `isWhole`: the recording as it came. `clips` are
 * the usual and the longest seconds that a model has learned from, if it must get windows like them.
 * `hearing` is as `speakingIn` takes it.
 */
export async function* windowsOf(samples, hearing, windowSeconds, clips) {
  const { sampleRate } = hearing;
  const frameSize = Math.round(FRAME_SECONDS * sampleRate);
  const blocks = heard(samples, frameSize, hearing);
  if (samples.length <= Math.round(Math.min(clips?.[1] ?? Infinity, windowSeconds) * sampleRate)) {
    const frames = [];
    for await (const block of blocks) frames.push(...block);
    const window = new Window(frames);
    if (window.spoken.length) yield { window, isWhole: true };
    return;
  }
  const most = Math.max(Math.floor(Math.round(windowSeconds * sampleRate) / frameSize), 2);
  const mostFilled = clips ? Math.max(most, LEAST_STRETCH) : Math.max(Math.trunc(FULLEST * most), 2);
  for await (const stretch of filled(blocks, mostFilled)) {
    for (const window of clips ? likeClips(stretch, clips, most) : [stretch]) {
      if (window.spoken.length) yield { window, isWhole: false };
    }
  }
}

/** The frames of each block. The last may be up to twice as long: a scrap is too little to judge by. */
async function* heard(samples, frameSize, hearing) {
  const length = BLOCK * frameSize;
  for (let start = 0, stop; start < samples.length; start = stop) {
    stop = samples.length - start >= 2 * length ? start + length : samples.length;
    const block = samples.subarray(start, stop);
    const levels = levelsOf(block, frameSize);
    yield (await speakingIn(block, frameSize, hearing)).map((speaking, index) => ({
      samples: block.subarray(index * frameSize, (index + 1) * frameSize),
      level: levels[index],
      time: (start + index * frameSize) / hearing.sampleRate,
      speaking,
    }));
  }
}

/** Windows of up to `most` frames, which lack only the middles of long pauses. */
async function* filled(blocks, most) {
  let held = [];
  function* full(undecided) {
    const isNear = widened(held.map(({ speaking }) => speaking), MARGIN);
    held = held.filter((_, index) => isNear[index] || index >= held.length - undecided);
    while (held.length - undecided > most) {
      yield new Window(held.splice(0, new Window(held).bestCut(most >> 1, most, true)));
    }
  }
  for await (const block of blocks) {
    held.push(...block);
    yield* full(MARGIN); // Speech may follow the last frames.
  }
  yield* full(0);
  yield new Window(held);
}

/** Cut at its longest pauses until each part has the usual length, or has no pause. */
function likeClips(given, clips, most) {
  if (!given.spoken.length) return [];
  const window = given.trimmed(CLIP_MARGIN);
  const [usual, longest] = clips.map((seconds) => seconds / FRAME_SECONDS);
  const isInner = ([start, stop]) => Math.min(start, window.length - stop) >= usual / 4;
  const lengthOf = ([start, stop]) => stop - start;
  const pauses = window.pauses().filter((pause) => lengthOf(pause) >= SHORTEST_PAUSE && isInner(pause));
  let parts;
  if (pauses.length && window.length > Math.min(usual, most)) {
    const [start, stop] = pauses.reduce((best, x) => (lengthOf(x) >= lengthOf(best) ? x : best));
    parts = [window.slice(0, (start + stop) >> 1), window.slice((start + stop) >> 1)];
  } else if (window.length > Math.max(Math.min(1.5 * longest, most), 2)) {
    parts = window.halves();
  } else {
    return [window];
  }
  return parts.flatMap((part) => likeClips(part, clips, most));
}
