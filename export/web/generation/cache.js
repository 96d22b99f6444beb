// What a search knows of its KV cache, which itself lies in the session: the tokens that it holds.

import { rowOf } from "../numbers.js";

// A prompt is read in chunks that begin at multiples of this. A stop is noticed between chunks.
export const PREFILL_TOKENS = 32;

let count = 0;

export class Cache {
  #session;
  #number = count++;
  #rows = [[]]; // The tokens that each row holds. All have the same length.
  #isSound = true; // A step that fails or is stopped may leave anything behind.

  constructor(session) {
    this.#session = session;
  }

  /**
   * Keeps only the whole chunks that begin `prompt`, and says if that can be of use.
   *
   * A new cache would get the very same numbers for those, whereas rounding depends on how other
   * tokens were grouped. So a reply never depends on what was asked before.
   */
  keepChunksOf(prompt) {
    const known = Math.min(commonLength(this.#rows[0], prompt), prompt.length - 1);
    const isOfUse = this.#isSound && this.#rows.length === 1;
    this.#rows = [prompt.slice(0, isOfUse ? known - (known % PREFILL_TOKENS) : 0)];
    return isOfUse;
  }

  /**
   * Reads what the cache lacks of `texts`, of which each goes on from its row among `origins`.
   * Gives the logits after each text, or after each of a lone text's `kept` last tokens.
   */
  async logits(texts, origins, { kept = 1, shortlist, signal }) {
    const { length } = texts[0];
    const known = texts.map((text, row) => commonLength(this.#rows[origins[row]], text));
    let past = Math.min(...known, length - kept);
    if (texts.length > 1 && past < length - 1) past = 0; // Only a lone row adds several tokens.
    const shared = Math.min(past, ...this.#rows.map((row) => commonLength(row, this.#rows[0])));

    const step = (end, options) => {
      const ids = texts.map((text) => text.slice(past, end));
      const request = { cache: this.#number, ids, past, origins, shared, length, ...options };
      past = end;
      return this.#session.step(request, signal);
    };
    this.#isSound = false;
    while (texts.length === 1 && nextChunk(past) <= length - kept) {
      await step(nextChunk(past), { kept: 1, shortlist: true });
    }
    const logits = await step(length, { kept, shortlist });
    [this.#rows, this.#isSound] = [texts, true];
    const rows = texts.length * kept;
    return Array.from({ length: rows }, (_, row) => rowOf(logits, row, logits.length / rows));
  }

  free() {
    this.#session.forget(this.#number);
  }
}

function nextChunk(position) {
  return position - (position % PREFILL_TOKENS) + PREFILL_TOKENS;
}

function commonLength(first, second) {
  let length = 0;
  while (length < first.length && first[length] === second[length]) length += 1;
  return length;
}
