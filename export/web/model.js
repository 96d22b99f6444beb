// What all tasks share: opening a file, checking a text's length, and running the graph.

import { checkOptions, checkText, InputError } from "./checks.js";
import { describe } from "./model-file.js";
import { openSession, SESSION_OPTIONS } from "./opening.js";
import { checkedSource, readAll } from "./sources.js";
import { idFeeds } from "./tensors.js";
import { modelTokenizer } from "./text/model-tokenizers.js";
import { isBlank } from "./text/patterns.js";

// No token spells more characters than this, so a longer text need not be tokenized to be refused.
export const MAX_CHARACTERS_PER_TOKEN = 64;
const MAX_CHARACTERS = 4_000_000;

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
  const tokenizer = modelTokenizer(definition, manifest.tokenizer_settings);
  const { session, defaults } = await openSession(source, bytes, manifest, options);
  if (signal?.aborted) {
    await session.release();
    throw signal.reason;
  }
  return new Task(session, defaults, manifest, tokenizer);
}

/** The base of each task's class. A member whose name begins with _ is for those classes alone. */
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

  /** The most tokens in a text. */
  get _maxInputLength() {
    return this.manifest.max_length;
  }

  /** The framed ids of a text that fits. `subject` begins a message, as in "The text". */
  _encode(text, subject, prefix = "") {
    this._checkCharacters(text, subject);
    return this._fitting(this.tokenizer.encode(prefix + text), subject);
  }

  /** The framed ids of a text, less its end or its start if it has over `length` of them. */
  _encodeCut(text, length, keepsEnd = false) {
    const { opening, closing } = this.tokenizer.frame;
    const most = Math.min(length * MAX_CHARACTERS_PER_TOKEN, MAX_CHARACTERS);
    const kept = (keepsEnd ? text.slice(-most) : text.slice(0, most)).toWellFormed();
    const ids = this.tokenizer.encodeUnframed(kept);
    const room = length - opening.length - closing.length;
    return [...opening, ...(keepsEnd ? ids.slice(-room) : ids.slice(0, room)), ...closing];
  }

  /** Whether a text with these ids is blank, has no tokens, or is unknown but for its punctuation. */
  _readsAsBlank(text, ids) {
    const { frame, unknownId } = this.tokenizer;
    const own = ids.slice(frame.opening.length, ids.length - frame.closing.length);
    if (isBlank(text) || !own.length) return true;
    const isWord = (id) => id !== unknownId && /[\p{L}\p{N}]/u.test(this.tokenizer.piece(id));
    return own.includes(unknownId) && !own.some(isWord);
  }

  _checkCharacters(text, subject) {
    checkText(text, subject);
    if (text.length > Math.min(this._maxInputLength * MAX_CHARACTERS_PER_TOKEN, MAX_CHARACTERS)) {
      throw this.#tooLong(subject, `${text.length} characters`);
    }
  }

  _fitting(ids, subject) {
    if (ids.length > this._maxInputLength) throw this.#tooLong(subject, `${ids.length} tokens`);
    return ids;
  }

  async _run(ids, feeds, signal) {
    return this.#openSession().run({ ...this._defaults, ...idFeeds(ids), ...feeds }, signal);
  }

  /** A step file's session, for as long as the model is open. */
  _stepSession() {
    return {
      step: (request, signal) => this.#openSession().step(request, signal),
      forget: (cache) => this.#session?.forget(cache),
    };
  }

  /** The numbers of an encoder's one output. */
  async _forward(ids, signal) {
    const [{ data }] = Object.values(await this._run(ids, {}, signal));
    if (!data.every(Number.isFinite)) {
      throw new Error(`The model's outputs are not finite. ${WHY_NOT_FINITE}`);
    }
    return data;
  }

  #openSession() {
    if (!this.#session) throw new Error("The model is closed.");
    return this.#session;
  }

  #tooLong(subject, size) {
    const limit = `the model takes at most ${this._maxInputLength} tokens`;
    return new InputError(`${subject} has ${size}, but ${limit}. Split it.`);
  }
}
