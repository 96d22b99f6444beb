// One sequence of tokens, written greedily or by sampling, as in `generation/sequences.py`.

import { ban, bestToken, forcedToken, noTokenLeft, penalizeRepeats } from "./processors.js";
import { ranksPlainly } from "./processors.js";
import { sample } from "./sampling.js";
import { Guesser } from "./speculation.js";

/** A search of one row. `generation/loop.js` says what a search has. */
export class Sequence {
  #ids;
  #options;
  #rules;
  #guesser;
  written = [];

  constructor(prompt, options, rules) {
    [this.#ids, this.#options, this.#rules] = [[...prompt], options, rules];
    this.#guesser = options.speculate ? new Guesser(prompt) : null;
    this.takesShortlist = ranksPlainly(options);
  }

  get texts() {
    return [this.#ids];
  }

  guess() {
    const room = this.#options.max_new_tokens - this.written.length - 1;
    return this.#guesser?.guess().slice(0, room) ?? [];
  }

  choose([logits]) {
    const token =
      forcedToken(this.written.length, this.#options, this.#rules) ?? this.#chosen(logits);
    if (this.#rules.end_ids.includes(token)) return [];
    this.written.push(token);
    this.#ids.push(token);
    this.#guesser?.add(token);
    return this.written.length < this.#options.max_new_tokens ? [0] : [];
  }

  #chosen(logits) {
    const options = this.#options;
    penalizeRepeats(logits, this.#ids, options.repetition_penalty);
    ban(logits, this.#ids, this.written.length, options, this.#rules);
    const best = bestToken(logits);
    if (logits[best] === -Infinity) throw noTokenLeft();
    return options.do_sample ? sample(logits, this.#ids.length - 1, options) : best;
  }
}
