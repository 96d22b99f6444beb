// The search of a file that holds its own: a portable export, or one from an earlier release.

import { HostCache, PassedCache } from "./graph-caches.js";

// A stream asks for 1, 2, 4, ... tokens at a time, up to this many. Without a cache, each search
// reads the whole text again.
const [MAX_STEP, MAX_STEP_WITH_CACHE] = [8, 3];

export class GraphSearch {
  #model;
  #keptCache = null; // The last call's, so that a chat reads only its new turn.

  constructor(model) {
    this.#model = model;
  }

  /**
   * As `HostSearch.tokens`, but they come all at once unless it `streams`. The noise and the rules
   * depend only on the text so far, so a stream's steps are one long search.
   */
  async *tokens(prompt, options, signal, streams) {
    const passes = streams && this.#model._defaults.cache;
    const cache = this.#takeHostCache(options) ?? (passes ? new PassedCache() : null);
    const most = cache ? MAX_STEP_WITH_CACHE : MAX_STEP;
    const written = [];
    try {
      for (let isLast = false; !isLast;) {
        const left = options.max_new_tokens - written.length;
        const count = streams ? Math.min(written.length + 1, most, left) : left;
        const least = Math.max(options.min_new_tokens - written.length, 0);
        const step = { ...options, max_new_tokens: count, min_new_tokens: least };
        const found = await this.#continue([...prompt, ...written], step, cache, signal);
        for (const token of found) written.push(token);
        isLast = found.length < count || count === left;
        yield [written, isLast];
      }
    } finally {
      if (cache instanceof HostCache) this.#keptCache = cache;
    }
  }

  /** The new tokens of one search. */
  async #continue(prompt, options, cache, signal) {
    const model = this.#model;
    const feeds = cache?.feeds(prompt, options) ?? {};
    const needless = model._defaults.with_cache && !feeds.known ? { with_cache: 0 } : {};
    const ids = [...prompt, ...model.tokenizer.frame.closing];
    const { outputs, tokens } = await model._search(
      ids,
      { ...options, ...needless },
      feeds,
      signal,
    );
    cache?.store(prompt, tokens, feeds, outputs);
    return tokens.slice(0, options.max_new_tokens);
  }

  /** No two calls share it. */
  #takeHostCache(options) {
    const { manifest } = this.#model;
    if (!manifest.host_cache || options.num_beams > 1) return null;
    const cache = this.#keptCache ?? new HostCache(manifest);
    this.#keptCache = null;
    return cache;
  }
}
