// Arithmetic on a value for each frame of sound.

export const FRAME_SECONDS = 0.032; // What Silero's model takes at once.

/** To the nearest. As in Python, a half goes to the even one. */
export function framesIn(seconds) {
  const frames = seconds / FRAME_SECONDS;
  return Math.round(frames) - (frames % 2 === 0.5);
}

/** Each frame's loudness, in decibels below full scale. */
export function levelsOf(samples, size) {
  return inFrames(samples, size, Math.ceil(samples.length / size)).map((frame) => {
    const mean = frame.reduce((sum, x) => sum + x, 0) / size;
    return 10 * Math.log10(frame.reduce((sum, x) => sum + (x - mean) ** 2, 0) / size + 1e-12);
  });
}

/** So many frames. The last sample fills up what is missing. */
export function inFrames(samples, size, count) {
  const filled = new Float32Array(count * size).fill(samples.at(-1) ?? 0);
  filled.set(samples.subarray(0, filled.length));
  return Array.from({ length: count }, (_, index) => filled.subarray(index * size, (index + 1) * size));
}

/** The largest value within so many places of each. True counts as 1. */
export function widened(values, reach) {
  return values.map((_, index) => Math.max(...values.slice(Math.max(index - reach, 0), index + reach + 1)));
}

/** The start and stop of each run of true values. */
export function runsOf(marks) {
  const runs = [];
  marks.forEach((mark, index) => {
    if (mark && !marks[index - 1]) runs.push([index, index]);
    if (mark) runs.at(-1)[1] += 1;
  });
  return runs;
}

/** Between the two nearest values, in proportion. */
export function percentile(values, percent) {
  const sorted = Float64Array.from(values).sort();
  const place = (percent / 100) * (sorted.length - 1);
  const below = sorted[Math.floor(place)];
  return below + (place % 1) * (sorted[Math.ceil(place)] - below);
}

export const clamped = (value, low, high) => Math.min(Math.max(value, low), high);
