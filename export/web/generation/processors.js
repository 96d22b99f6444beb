// Logit processors, as in `generation/processors.py`. Each works on one row, in place.

import { WHY_NOT_FINITE } from "../model.js";

/** Of every token in the text. */
export function penalizeRepeats(scores, ids, penalty) {
  for (const id of penalty === 1 ? [] : new Set(ids)) {
    scores[id] = scores[id] < 0 ? scores[id] * penalty : scores[id] / penalty;
  }
}

/** Rules out what may not follow `ids`, of which the last `written` are new. */
export function ban(scores, ids, written, options, rules) {
  const ends = written < options.min_new_tokens ? rules.end_ids : [];
  const banned = [...rules.banned_ids, ...ends, ...repeats(ids, options.no_repeat_ngram_size)];
  for (const id of banned) scores[id] = -Infinity;
}

/** The tokens that have already followed the last `size - 1` tokens. */
function repeats(ids, size) {
  if (!size) return [];
  const latest = ids.slice(ids.length - size + 1);
  const follows = (end) => latest.every((id, index) => ids[end - size + 1 + index] === id);
  return ids.filter((_, end) => end >= size - 1 && follows(end));
}

/** The token that must follow so many new ones, or null. It adds nothing to a score. */
export function forcedToken(written, options, rules) {
  if (rules.forced_last_id !== null && written + 1 >= options.max_new_tokens) {
    return rules.forced_last_id;
  }
  return written ? null : rules.forced_first_id;
}

/** Whether only the model's few best tokens can be chosen, so that a shortlist will do. */
export function ranksPlainly(options) {
  const changes =
    options.do_sample || options.no_repeat_ngram_size || options.repetition_penalty !== 1;
  return Boolean(options.shortlist) && !changes;
}

/** The token with the first of the highest scores. */
export function bestToken(scores) {
  let best = 0;
  for (let id = 1; id < scores.length; id++) {
    if (scores[id] > scores[best]) best = id;
  }
  return best;
}

export function logSoftmax(scores) {
  const highest = scores[bestToken(scores)];
  if (highest === -Infinity) return;
  let total = 0;
  for (let id = 0; id < scores.length; id++) total += Math.exp(scores[id] - highest);
  const normalizer = highest + Math.log(total);
  for (let id = 0; id < scores.length; id++) scores[id] -= normalizer;
}

export function checkFinite(logits) {
  let highest = -Infinity;
  for (let id = 0; id < logits.length; id++) highest = Math.max(highest, logits[id]);
  if (!Number.isFinite(highest))
    throw new Error(`The model's scores are not finite. ${WHY_NOT_FINITE}`);
}

export function noTokenLeft() {
  return new Error(
    "No token can come next: min_new_tokens or no_repeat_ngram_size has ruled out every one.",
  );
}
