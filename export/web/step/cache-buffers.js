// The keys and values of one search, with room to spare.

const GROWTH = 64; // In tokens.

export class CacheBuffers {
  #shape;
  #allocate;
  #rows = 0;
  #capacity = 0;
  #logits = new Float32Array();

  /**
   * `allocate(dims)` gives a part full of zeros: its `numbers()` as a Float32Array, and `free()`.
   * `shape` is the manifest's `step_file`.
   */
  constructor(shape, allocate) {
    [this.#shape, this.#allocate] = [shape, allocate];
    /** Each block's keys and then its values, as (rows, heads, capacity, headDim). */
    this.parts = [];
  }

  /** The name of each part's input and output. */
  get names() {
    return this.parts.map((_, index) => {
      const part = `${index >> 1}.${index % 2 ? "value" : "key"}`;
      return [`past_key_values.${part}`, `present.${part}`];
    });
  }

  /** Arranges the rows as a request of `generation/cache.js` asks, with room for its whole texts. */
  prepare({ ids, past, origins, shared, length }) {
    if (past && !this.parts.length) throw new Error("The session has lost its cache.");
    if (ids.length !== this.#rows || length > this.#capacity) this.#move(origins, past, length);
    else if (past > shared) this.#reorder(origins, shared, past);
  }

  /** Puts `entries`, of (rows, heads, tokens, headDim), after the `past` tokens of a part. */
  write(part, past, entries) {
    const { key_heads: heads, head_dim: headDim } = this.#shape;
    const [numbers, size] = [part.numbers(), entries.length / (this.#rows * heads)];
    for (let head = 0; head < this.#rows * heads; head++) {
      const own = entries.subarray(head * size, (head + 1) * size);
      numbers.set(own, (head * this.#capacity + past) * headDim);
    }
  }

  /** A copy, in place of the last one. A new array in each step would pile up as garbage. */
  holdLogits(logits) {
    if (this.#logits.length < logits.length) this.#logits = new Float32Array(logits.length);
    this.#logits.set(logits);
    return this.#logits.subarray(0, logits.length);
  }

  free() {
    for (const part of this.parts.splice(0)) part.free();
  }

  #move(origins, past, length) {
    const { blocks, key_heads: heads, head_dim: headDim } = this.#shape;
    // Growing by a share keeps the copying of a long text in proportion to its length.
    const capacity = Math.ceil((1.125 * length) / GROWTH) * GROWTH;
    const [before, after] = [this.#capacity * headDim, capacity * headDim];
    for (let index = 0; index < 2 * blocks; index++) {
      const [old, part] = [
        this.parts[index],
        this.#allocate([origins.length, heads, capacity, headDim]),
      ];
      const [source, target] = [old?.numbers(), part.numbers()];
      for (const [from, to] of past ? this.#headPairs(origins) : []) {
        target.set(source.subarray(from * before, from * before + past * headDim), to * after);
      }
      this.parts[index] = part;
      old?.free();
    }
    [this.#rows, this.#capacity] = [origins.length, capacity];
  }

  /** Beams agree in all but their last tokens, so only those from `start` to `end` are copied. */
  #reorder(origins, start, end) {
    const at = (head, token) => (head * this.#capacity + token) * this.#shape.head_dim;
    const pairs = this.#headPairs(origins).filter(([from, to]) => from !== to);
    for (const part of pairs.length ? this.parts : []) {
      const numbers = part.numbers();
      const tails = pairs.map(([from]) => numbers.slice(at(from, start), at(from, end)));
      pairs.forEach(([, to], index) => numbers.set(tails[index], at(to, start)));
    }
  }

  /** For each head of each row, counted through the rows: where it comes from, and goes. */
  #headPairs(origins) {
    const heads = this.#shape.key_heads;
    return origins.flatMap((origin, row) =>
      Array.from({ length: heads }, (_, head) => [origin * heads + head, row * heads + head]),
    );
  }
}
