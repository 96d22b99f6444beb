// Two ways to run a step file. Each has `step(request)`, which gives logits, `forget(cache)` and
// `release()`, and holds the caches that the requests number. `generation/cache.js` makes those.

import { ELEMENT_TYPES } from "../protobuf.js";
import { sizeOf, tensor } from "../tensors.js";
import { CacheBuffers } from "./cache-buffers.js";
import { newEntriesOf, POSITIONS } from "./new-entries.js";
import { Program } from "./program.js";

class Caches {
  #caches = new Map();
  #create;

  constructor(shape, allocate) {
    this.#create = () => new CacheBuffers(shape, allocate);
  }

  prepared(request) {
    if (!this.#caches.has(request.cache)) this.#caches.set(request.cache, this.#create());
    const buffers = this.#caches.get(request.cache);
    buffers.prepare(request);
    return buffers;
  }

  forget(cache) {
    this.#caches.get(cache)?.free();
    this.#caches.delete(cache);
  }

  forgetAll() {
    for (const cache of this.#caches.keys()) this.forget(cache);
  }
}

/** The cache stays in onnxruntime's heap, where attention adds to it. Only the logits are copied. */
export class InPlaceSession {
  #runtime;
  #program;
  #caches;

  /** `file` has a step file's `plan`, its `dataFile`, and the `shape` of its cache. */
  static async open(runtime, { plan, dataFile, shape }, signal, onShare) {
    const session = new InPlaceSession();
    session.#runtime = runtime;
    session.#program = await Program.open(runtime, plan, dataFile, signal, onShare);
    session.#caches = new Caches(shape, (dims) => {
      const stored = runtime.createTensor(ELEMENT_TYPES.float32, dims, 4 * sizeOf(dims));
      const numbers = () => runtime.view(Float32Array, stored.pointer, sizeOf(dims));
      numbers().fill(0);
      return { stored, numbers, free: () => runtime.releaseTensor(stored) };
    });
    return session;
  }

  /** The logits hold until the next step with the same cache. */
  step(request) {
    const runtime = this.#runtime;
    const buffers = this.#caches.prepared(request);
    const { parts, names } = buffers;
    const feeds = Object.entries(feedsOf(request)).map(([name, x]) => [
      name,
      runtime.storeTensor(x),
    ]);
    const bound = names.flatMap((pair, index) => pair.map((name) => [name, parts[index].stored]));
    try {
      return this.#program.run(new Map([...feeds, ...bound]), (outputs) => {
        const { pointer, dims } = outputs.get("logits");
        return buffers.holdLogits(runtime.view(Float32Array, pointer, sizeOf(dims)));
      });
    } finally {
      for (const [, stored] of feeds) runtime.releaseTensor(stored);
    }
  }

  forget(cache) {
    this.#caches.forget(cache);
  }

  release() {
    this.#caches.forgetAll();
    this.#program.release();
  }
}

/** Over a session of `withNewEntries` that has only `run`. Each step sends it the whole cache. */
export class CopyingSession {
  #session;
  #defaults;
  #caches;

  constructor(session, defaults, shape) {
    [this.#session, this.#defaults] = [session, defaults];
    this.#caches = new Caches(shape, (dims) => {
      const part = { type: "float32", data: new Float32Array(sizeOf(dims)), dims };
      return { part, numbers: () => part.data, free() {} };
    });
  }

  async step(request, signal) {
    const { ids, past } = request;
    const buffers = this.#caches.prepared(request);
    const { parts, names } = buffers;
    const feeds = { ...this.#defaults, ...feedsOf(request) };
    if (!this.#defaults.shortlist) delete feeds.shortlist;
    const positions = ids[0].map((_, index) => past + index);
    feeds[POSITIONS] = tensor("int64", positions, [positions.length]);
    names.forEach(([input], index) => (feeds[input] = parts[index].part));
    const outputs = await this.#session.run(feeds, signal);
    parts.forEach((part, index) => {
      const [, output] = names[index];
      buffers.write(part, past, outputs[newEntriesOf(output)].data);
    });
    return outputs.logits.data;
  }

  forget(cache) {
    this.#caches.forget(cache);
  }

  release() {
    this.#caches.forgetAll();
    return this.#session.release();
  }
}

function feedsOf({ ids, past, kept, shortlist }) {
  const [rows, total] = [ids.length, past + ids[0].length];
  const mask = new BigInt64Array(rows * total).fill(1n);
  return {
    input_ids: tensor("int64", ids.flat(), [rows, ids[0].length]),
    attention_mask: { type: "int64", data: mask, dims: [rows, total] },
    num_logits_to_keep: tensor("int64", [kept], []),
    shortlist: tensor("int64", [shortlist], []),
  };
}
