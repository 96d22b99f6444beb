// The search of a step file: one call of the model, and then the search chooses its next tokens.
//
// A search is a `Sequence` or `Beams`. It has the `texts` of its rows, a `guess()` of its next
// tokens, and the tokens that are `written` for good. `choose(logits)` adds a token to each row,
// and gives the rows that the new ones go on from, or none at the end.

import { Beams } from "./beams.js";
import { Cache } from "./cache.js";
import { checkFinite } from "./processors.js";
import { Sequence } from "./sequence.js";

// A stream that is dropped half way never reaches its `finally`.
const abandoned = new FinalizationRegistry((cache) => cache.free());

export class HostSearch {
  #session;
  #context;
  #rules;
  #keptCache = null; // The last call's, so that a chat reads little more than its latest turns.

  /** `session` has `step` and `forget`, as those of `step/sessions.js` do. */
  constructor(session, manifest, endIds) {
    this.#session = session;
    this.#context = manifest.max_length;
    this.#rules = { ...manifest.search_rules, end_ids: endIds };
  }

  /** Yields the new tokens so far, without an end token, and whether they are all. */
  async *tokens(prompt, options, signal) {
    const search =
      options.num_beams > 1
        ? new Beams(prompt, options, this.#rules)
        : new Sequence(prompt, options, this.#rules);
    const cache = this.#keptCache ?? new Cache(this.#session);
    this.#keptCache = null; // No two calls share it.
    cache.keepChunksOf(prompt);
    abandoned.register(search, cache, search);
    try {
      for (let origins = [0]; origins.length;) {
        const texts = search.texts.map((text) => this.#windowOf(text));
        // A guess ends where the window would move.
        const guess = search.guess().slice(0, this.#context - texts[0].length);
        texts[0].push(...guess);
        const wanted = { kept: guess.length + 1, shortlist: search.takesShortlist, signal };
        const logits = await cache.logits(texts, origins, wanted);

        // Each token is chosen just as without a guess. While they agree, the next logits hold too.
        for (let index = 0; index <= guess.length; index++) {
          const own = guess.length ? [logits[index]] : logits;
          own.forEach(checkFinite);
          origins = search.choose(own);
          yield [search.written, !origins.length];
          if (!origins.length || search.written.at(-1) !== guess[index]) break;
        }
      }
    } finally {
      abandoned.unregister(search);
      this.#keptCache?.free();
      const hasMoved = prompt.length + search.written.length > this.#context;
      this.#keptCache = cache.keepChunksOf(prompt) && !hasMoved ? cache : null;
      if (!this.#keptCache) cache.free();
    }
  }

  /** The tokens from which the next one is chosen. A full context drops its oldest quarter. */
  #windowOf(ids) {
    const hop = Math.max(Math.floor(this.#context / 4), 1);
    return ids.slice(Math.floor(Math.max(ids.length - 1 + hop - this.#context, 0) / hop) * hop);
  }
}
