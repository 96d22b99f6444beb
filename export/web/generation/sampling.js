// Drawing a token, as `generation/sampling.py` does and with the same noise.

import { bestToken } from "./processors.js";

const NOISE_MULTIPLIERS = [0x3504f333, 0x5db3d743, 0x1e3779b9];
const NOISE_BITS = 23;

// The noise lies between -2.9 and 16.7, so a token that is further behind the best cannot win.
const NOISE_RANGE = 20;

/** The token after the one at `position`. The largest score plus Gumbel noise is a sample. */
export function sample(logits, position, options) {
  const highest = logits[bestToken(logits)];
  const scores = logits.map((logit) => (logit - highest) / options.temperature);
  const least = Math.max(leastKept(scores, options), -NOISE_RANGE);
  const key = mix(mix(mix(options.seed + 1)) + position); // The middle one adds the row, which is 0.
  let [best, bestScore] = [0, -Infinity];
  for (let id = 0; id < scores.length; id++) {
    if (scores[id] < least) continue;
    const uniform = ((mix(key + mix(id + 1)) >>> (32 - NOISE_BITS)) + 0.5) / 2 ** NOISE_BITS;
    const score = scores[id] - Math.log(-Math.log(uniform));
    if (score > bestScore) [best, bestScore] = [id, score];
  }
  return best;
}

/** The lowest score that `top_k`, then `top_p`, then `min_p` leave. The best score is 0. */
function leastKept(scores, { top_k: topK, top_p: topP, min_p: minP }) {
  const byShare = Math.log(minP);
  if (!topK && topP === 1) return byShare;
  // Sorting is the slow part, and the tokens that cannot win need no order.
  const ordered = scores
    .filter((score) => score >= -NOISE_RANGE)
    .sort()
    .reverse();
  let least = 0 < topK && topK <= ordered.length ? ordered[topK - 1] : -Infinity;
  if (topP < 1) {
    let total = 0;
    for (const score of scores) total += score >= least ? Math.exp(score) : 0;
    let [count, sum] = [1, 1];
    while (count < ordered.length && sum < topP * total) sum += Math.exp(ordered[count++]);
    least = Math.max(least, ordered[count - 1]);
  }
  return Math.max(least, byShare);
}

/** In wrapping 32-bit arithmetic. */
function mix(x) {
  for (const multiplier of NOISE_MULTIPLIERS) x = Math.imul(x ^ (x >>> 16), multiplier);
  return x ^ (x >>> 16);
}
