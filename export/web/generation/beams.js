// Beam search for one prompt, as in `generation/beams.py`.

import { ban, forcedToken, logSoftmax, noTokenLeft, penalizeRepeats } from "./processors.js";
import { ranksPlainly } from "./processors.js";

const MAX_SHORTLISTED = 16; // A shortlist has exact logits for at least so many of a row's best.

/** A search with a row for each running beam. `generation/loop.js` says what a search has. */
export class Beams {
  #prompt;
  #options;
  #rules;
  #candidates;
  #running = [{ tokens: [], score: 0 }];
  #finished = [];
  written = [];

  constructor(prompt, options, rules) {
    [this.#prompt, this.#options, this.#rules] = [prompt, options, rules];
    // Each beam has one more candidate than there are end tokens, so that enough go on.
    this.#candidates = (1 + rules.end_ids.length) * options.num_beams;
    this.takesShortlist = this.#candidates <= MAX_SHORTLISTED && ranksPlainly(options);
  }

  get texts() {
    return this.#running.map(({ tokens }) => [...this.#prompt, ...tokens]);
  }

  guess() {
    return [];
  }

  choose(logits) {
    const { num_beams: width, max_new_tokens: limit } = this.#options;
    const length = this.#running[0].tokens.length + 1;
    const running = [];
    for (const [rank, { origin, token, score }] of this.#bestExtensions(logits).entries()) {
      const isEnd = this.#rules.end_ids.includes(token);
      const tokens = [...this.#running[origin].tokens, ...(isEnd ? [] : [token])];
      if (isEnd || length >= limit) {
        if (rank < width) this.#finished.push({ tokens, score: score / this.#penalty(length) });
      } else if (running.length < width) {
        running.push({ tokens, score, origin });
      }
    }
    this.#finished = this.#finished.sort(byScore).slice(0, width);
    this.#running = running;
    if (running.length && this.#canImprove(length)) return running.map(({ origin }) => origin);
    if (!this.#finished.length) throw noTokenLeft();
    this.written = this.#finished[0].tokens;
    return [];
  }

  /** Best first, each with its beam, its token and its total log-probability. */
  #bestExtensions(logits) {
    let [found, least] = [[], -Infinity];
    for (const [origin, beam] of this.#running.entries()) {
      const scores = this.#scores(logits[origin], beam.tokens);
      for (let token = 0; token < scores.length; token++) {
        const score = Math.fround(beam.score + scores[token]);
        if (score <= least) continue;
        found.push({ origin, token, score });
        if (found.length < 2 * this.#candidates) continue;
        found = found.sort(byScore).slice(0, this.#candidates);
        least = found.at(-1).score;
      }
    }
    return found.sort(byScore).slice(0, this.#candidates);
  }

  /** As in transformers, a beam's repeats are penalized after the softmax. */
  #scores(scores, tokens) {
    const [options, rules, ids] = [this.#options, this.#rules, [...this.#prompt, ...tokens]];
    const forced = forcedToken(tokens.length, options, rules);
    if (forced !== null) return scores.fill(-Infinity).fill(0, forced, forced + 1);
    logSoftmax(scores);
    penalizeRepeats(scores, ids, options.repetition_penalty);
    ban(scores, ids, tokens.length, options, rules);
    if (rules.renormalize) logSoftmax(scores);
    return scores;
  }

  /** Whether the best running beam could still displace a finished one. */
  #canImprove(length) {
    const { num_beams: width, max_new_tokens: limit } = this.#options;
    const { early_stopping: earlyStopping } = this.#rules;
    if (this.#finished.length < width) return true;
    let penalty = this.#penalty(length);
    if (earlyStopping === "never") penalty = Math.max(penalty, this.#penalty(limit));
    else if (earlyStopping) return false;
    return this.#running[0].score / penalty > this.#finished.at(-1).score;
  }

  /** What the log-probability of so many tokens is divided by. */
  #penalty(length) {
    const { length_penalty: power, length_penalty_offset: offset } = this.#options;
    return ((length + offset) / (offset + 1)) ** power;
  }
}

function byScore(first, second) {
  return second.score - first.score;
}
