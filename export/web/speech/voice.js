// Which frames of a recording hold speech, as in `inputs/voice.py`. Silero's model says where, and
// the loudness when.

import { resampled } from "../media/sample-rate.js";
import { mean, sum } from "../numbers.js";
import { clamped, inFrames, levelsOf, percentile, runsOf, widened } from "./frames.js";
import { FRAME, RATE, speechChances } from "./silero.js";
import { tonesIn } from "./tones.js";

const LEAST_CHANCE = 0.25; // Half the usual, at which some short words are missed.
const LEAST_SUM = 2.5; // Of the chances in a run of frames. A noise that sets in has less than a word.
const UNSURE_FRAMES = 12; // Until it has warmed up, the model gives even a word less.
const LAG_FRAMES = 4; // The model may hear a word so much later than it begins.
const [SHORTEST_WORD, LONGEST_WORD] = [3, 20];
const [SILENT_DB, USUAL_DB, WIDEST_RANGE_DB] = [-100, -14, 40];
const NEAR_FRAMES = 15;

/**
 * For each frame of up to about a minute, whether it holds speech. `run` runs Silero's model. What
 * it `hears` is "speech", or "tones" if any sound with a pitch counts too, or "all" but silence.
 */
export async function speakingIn(samples, frameSize, { sampleRate, run, hears }) {
  const levels = levelsOf(samples, frameSize);
  let isVoice = levels.map(() => true);
  if (Math.max(...levels) > SILENT_DB && hears !== "all") {
    const frames = levelled(inFrames(resampled(samples, sampleRate, RATE), FRAME, levels.length), levels);
    const hasTone = hears === "tones" ? tonesIn(frames) : [];
    const marks = (await voicesIn(frames, run)).map((mark, index) => Boolean(mark || hasTone[index]));
    isVoice = widened(marks, LAG_FRAMES);
  }
  const isLoud = standsOut(levels);
  const speaking = levels.map((level, index) => Boolean(level > SILENT_DB && isVoice[index] && isLoud[index]));
  for (const sound of runsOf(widened(speaking, 2))) {
    if (sum(speaking.slice(...sound)) < SHORTEST_WORD) speaking.fill(false, ...sound); // A click or a breath.
  }
  return speaking;
}

async function voicesIn(frames, run) {
  const chances = await speechChances(frames, run);
  const marks = chances.map((chance) => chance > LEAST_CHANCE);
  for (const [start, stop] of runsOf(marks)) {
    const isWhole = start > UNSURE_FRAMES && stop < frames.length;
    if (isWhole && sum(chances.slice(start, stop)) < LEAST_SUM) marks.fill(false, start, stop);
  }
  if (frames.length > LONGEST_WORD || marks.includes(true)) return marks;
  const silence = Array(LONGEST_WORD).fill(new Float32Array(FRAME)); // A lone word is heard better after it.
  return marks.fill((await voicesIn([...silence, ...frames, ...silence], run)).includes(true));
}

/** Centred on 0, and with a quiet speaker at the level of a loud one. */
function levelled(frames, levels) {
  const [offset, floor] = [mean(frames.map(mean)), Math.max(...levels) - WIDEST_RANGE_DB];
  const peaks = widened(levels, NEAR_FRAMES).map((peak) => Math.max(peak, floor));
  const padded = [...Array(NEAR_FRAMES).fill(peaks[0]), ...peaks, ...Array(NEAR_FRAMES).fill(peaks.at(-1))];
  return frames.map((frame, index) => {
    const gain = 10 ** ((USUAL_DB - mean(padded.slice(index, index + 2 * NEAR_FRAMES + 1))) / 20);
    return frame.map((sample) => (sample - offset) * gain);
  });
}

/**
 * Whether each frame is above the background, and not far below the sounds around it. This finds
 * short pauses, through which Silero's model goes on hearing speech.
 */
function standsOut(levels) {
  const [background, peaks] = [percentile(levels, 10), widened(levels, NEAR_FRAMES)];
  return levels.map((level, i) => level > clamped(background + 6, peaks[i] - 35, peaks[i] - 12));
}
