// What all tasks share: opening a file, and running the graph.

import { checkOptions } from "./checks.js";
import { describe } from "./model-file.js";
import { openSession, SESSION_OPTIONS } from "./opening.js";
import { checkedSource, readAll } from "./sources.js";
import { modelTokenizer } from "./text/model-tokenizers.js";

export const WHY_NOT_FINITE = "Its training has diverged, or it overflows in half precision.";

/** Opens a file as the one of `classes` that has its task. */
export async function openAs(classes, file, options = {}) {
  checkOptions(options, SESSION_OPTIONS);
  const { signal } = options;
  const source = checkedSource(file, "the ONNX file");
  const bytes = await readAll(source, signal);
  const { manifest, definition } = describe(bytes);
  const Task = classes.find(({ task }) => task === manifest.task);
  if (!Task) {
    const tasks = classes.map(({ task }) => task).join(", ");
    throw new Error(`The model's task is ${manifest.task ?? "none"}, but must be one of: ${tasks}.`);
  }
  const tokenizer = definition && modelTokenizer(definition, manifest.tokenizer_settings);
  const { session, defaults } = await openSession(source, bytes, manifest, options);
  try {
    const model = new Task(session, defaults, manifest, tokenizer);
    signal?.throwIfAborted();
    await model._finishOpening(options);
    return model;
  } catch (error) {
    await session.release();
    throw error;
  }
}

/**
 * The base of each task's class. A member whose name begins with _ is for those classes alone.
 * Each supplies `_feeds(row)`, which gives the graph's inputs for one row, such as a text's ids.
 */
export class Model {
  #session;

  /** Opens an ONNX file, which must have this class's task. */
  static open(file, options) {
    return openAs([this], file, options);
  }

  constructor(session, defaults, manifest, tokenizer) {
    this.#session = session;
    this._defaults = defaults; // The tensor of each optional input.
    this.task = manifest.task;
    this.manifest = manifest;
    this.tokenizer = tokenizer;
  }

  /** Frees the weights, which the garbage collector cannot. */
  async close() {
    const session = this.#session;
    this.#session = null;
    await session?.release();
  }

  /** Opens whatever else the task needs. It gets the options of `load`. */
  async _finishOpening() {}

  async _run(row, feeds, signal) {
    return this.#openSession().run({ ...this._defaults, ...this._feeds(row), ...feeds }, signal);
  }

  /** A step file's session, for as long as the model is open. */
  _stepSession() {
    return {
      step: (request, signal) => this.#openSession().step(request, signal),
      forget: (cache) => this.#session?.forget(cache),
    };
  }

  /** The numbers of an encoder's one output. */
  async _forward(row, signal) {
    const [{ data }] = Object.values(await this._run(row, {}, signal));
    if (!data.every(Number.isFinite)) {
      throw new Error(`The model's outputs are not finite. ${WHY_NOT_FINITE}`);
    }
    return data;
  }

  #openSession() {
    if (!this.#session) throw new Error("The model is closed.");
    return this.#session;
  }
}
