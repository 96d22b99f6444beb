// Translates with a keras_xformer ONNX file and nothing else, in Node or a browser.

import { InferenceSession, Tensor } from "onnxruntime-web";

import { readMetadata, requireOptions } from "./model-file.js";
import { Tokenizer } from "./tokenizer.js";

const FORMAT_VERSION = 3;
const OWN_IDS = { pad_id: 0, end_ids: [2] }; // Of a tokenizer that did not come with a checkpoint.

// No token spells more characters than this, so a longer text need not be tokenized to be refused.
const MAX_CHARACTERS_PER_TOKEN = 64;
const BLANK = /^[\0-\x20\x7f-\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u2581\u3000\ufeff]*$/;

/** The search options, and the least and the most that each may be. */
export const OPTIONS = {
  num_beams: [1, 1024],
  max_new_tokens: [1, 1_000_000],
  length_penalty: [-10, 10],
  repetition_penalty: [0.01, 100],
  no_repeat_ngram_size: [0, 100],
};

export class Translator {
  #session;
  #defaults;

  /** @param {Uint8Array} bytes The contents of the ONNX file. */
  static async open(bytes) {
    const { manifest, definition } = describe(bytes);
    const { model, defaults } = requireOptions(bytes);
    const session = await InferenceSession.create(model, { logSeverityLevel: 4 });
    return new Translator(session, defaults, manifest, new Tokenizer(definition));
  }

  constructor(session, defaults, manifest, tokenizer) {
    this.#session = session;
    this.#defaults = defaults;
    this.manifest = manifest;
    this.tokenizer = tokenizer;
  }

  /** The translation of one text, or "" if it is blank. Options default to the model's. */
  async translate(text, options = {}) {
    const feeds = this.#optionFeeds(options);
    if (BLANK.test(text)) return "";
    const ids = this.#encode(text);
    const shape = [1, ids.length];
    const { sequences } = await this.#session.run({
      ...feeds,
      input_ids: new Tensor("int64", ids, shape),
      attention_mask: new Tensor("int64", Array(ids.length).fill(1), shape),
    });
    return this.#decode(Array.from(sequences.data, Number));
  }

  /** Frees the weights, which the garbage collector cannot. */
  close() {
    return this.#session.release();
  }

  #encode(text) {
    const { prefix = "", max_length: limit } = this.manifest;
    const tooLong = (size) =>
      new Error(`The text has ${size}, but the model takes at most ${limit} tokens. Split it.`);
    if (text.length > limit * MAX_CHARACTERS_PER_TOKEN) throw tooLong(`${text.length} characters`);
    const ids = this.tokenizer.encode(prefix + text);
    if (ids.length > limit) throw tooLong(`${ids.length} tokens`);
    return ids;
  }

  #decode(ids) {
    const { end_ids, pad_id } = this.manifest.tokenizer_settings ?? OWN_IDS;
    const end = ids.findIndex((id) => end_ids.includes(id));
    const content = end < 0 ? ids : ids.slice(0, end);
    return this.tokenizer.decode(content.filter((id) => id !== pad_id));
  }

  #optionFeeds(options) {
    for (const [name, value] of Object.entries(options)) this.#check(name, value);
    const feeds = Object.entries(this.#defaults).map(([name, { type, value }]) => [
      name,
      new Tensor(type, [options[name] ?? value], []),
    ]);
    return Object.fromEntries(feeds);
  }

  #check(name, value) {
    if (!Object.hasOwn(OPTIONS, name)) {
      throw new Error(`Unknown option ${name}. Choose from ${Object.keys(OPTIONS).join(", ")}.`);
    }
    if (!this.#defaults[name]) {
      throw new Error(`This export has no ${name} option. Export the model again.`);
    }
    const [low, high] = OPTIONS[name];
    const whole = this.#defaults[name].type === "int64";
    if (!((whole ? Number.isInteger : Number.isFinite)(value) && low <= value && value <= high)) {
      const kind = whole ? "an integer" : "a number";
      throw new Error(`${name} must be ${kind} from ${low} to ${high}.`);
    }
    if (name === "num_beams" && value > 1 && this.#defaults.do_sample?.value) {
      throw new Error("This model samples, which needs num_beams to be 1.");
    }
  }
}

/** The manifest and the tokenizer's definition, if this is a file that we can run. */
function describe(bytes) {
  let metadata;
  try {
    metadata = readMetadata(bytes);
  } catch (cause) {
    throw new Error("The model is not an ONNX file, or is cut short.", { cause });
  }
  if (!metadata.has("keras_xformer.json")) {
    throw new Error("The model was not exported by keras_xformer.");
  }
  const manifest = JSON.parse(metadata.get("keras_xformer.json"));
  if (!(manifest.format_version <= FORMAT_VERSION)) {
    throw new Error(
      `The model has format version ${manifest.format_version}, but this client reads up to ` +
        `${FORMAT_VERSION}. Use the client of a later keras_xformer.`,
    );
  }
  if (manifest.task !== "translate") {
    const task = manifest.task ?? "none";
    throw new Error(`The model's task is ${task}, but this client only translates.`);
  }
  return { manifest, definition: metadata.get("tokenizer.json") };
}
