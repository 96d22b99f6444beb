// The KV cache of one text, kept between the searches of a file that holds its own search.
// Each class gives the `feeds` for a prompt, and then `store`s the outputs.

import { tensor } from "../tensors.js";

const GROWTH = 32; // In tokens. A step attends over the whole capacity, so it grows by little.

/** For a file whose manifest has `host_cache`. Any text can follow: only what changed is read. */
export class HostCache {
  #shape;
  #maxLength;
  #ids = [];
  #capacity = 0;
  #parts; // Each block's keys and then its values, as (heads, capacity, headDim).

  constructor({ host_cache: [blocks, heads, headDim], max_length: maxLength }) {
    this.#shape = { blocks, heads, headDim };
    this.#maxLength = maxLength;
    this.#parts = Array.from({ length: 2 * blocks }, () => new Float32Array());
  }

  feeds(prompt, options) {
    // A window that moves is read anew.
    if (prompt.length + options.max_new_tokens > this.#maxLength + 1) return {};
    const { heads, headDim } = this.#shape;
    let known = 0; // The last token must always be read.
    while (known < prompt.length - 1 && this.#ids[known] === prompt[known]) known += 1;
    const feeds = { known: tensor("int64", [known], [1]) };
    for (const [index, data] of this.#parts.entries()) {
      const name = `past.${index >> 1}.${index % 2 ? "values" : "keys"}`;
      feeds[name] = { type: "float32", data, dims: [1, heads, this.#capacity, headDim] };
    }
    return feeds;
  }

  /** `tokens` are those that the search wrote. The new keys and values follow its one score. */
  store(prompt, tokens, feeds, outputs) {
    if (!feeds.known) return;
    const { blocks, heads, headDim } = this.#shape;
    const known = Number(feeds.known.data[0]);
    const last = prompt.length - 1;
    const flat = outputs.scores.data.subarray(1);
    const steps = flat.length / (2 * blocks * heads * headDim) - (last - known);
    this.#reserve(last + steps);

    let read = 0;
    const take = (part, head, token, count) => {
      const numbers = flat.subarray(read, read + count * headDim);
      this.#parts[part].set(numbers, (head * this.#capacity + token) * headDim);
      read += numbers.length;
    };
    // First (blocks, tokens, heads, 2, headDim), and then (2 * blocks, heads, steps, headDim).
    for (let block = 0; block < blocks; block++) {
      for (let token = known; token < last; token++) {
        for (let head = 0; head < heads; head++) {
          take(2 * block, head, token, 1);
          take(2 * block + 1, head, token, 1);
        }
      }
    }
    for (let part = 0; part < 2 * blocks; part++) {
      for (let head = 0; head < heads; head++) take(part, head, last, steps);
    }
    this.#ids = [...prompt, ...tokens].slice(0, last + steps);
  }

  #reserve(length) {
    if (length <= this.#capacity) return;
    const { heads, headDim } = this.#shape;
    const [before, after] = [this.#capacity * headDim, (length + GROWTH) * headDim];
    this.#parts = this.#parts.map((old) => {
      const grown = new Float32Array(heads * after);
      for (let head = 0; head < heads; head++) {
        grown.set(old.subarray(head * before, (head + 1) * before), head * after);
      }
      return grown;
    });
    this.#capacity = length + GROWTH;
  }
}

/** For an older file that gives a `next_cache`. It only suits a text that goes on. */
export class PassedCache {
  #cache = null;

  feeds() {
    return this.#cache ? { cache: this.#cache } : {};
  }

  store(prompt, tokens, feeds, { next_cache: cache }) {
    this.#cache = cache;
  }
}
