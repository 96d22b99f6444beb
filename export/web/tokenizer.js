// Hugging Face's JavaScript tokenizer, adapted where it differs from the one that Python runs.

import { ByteFallbackDecoder, Tokenizer as Engine } from "@huggingface/tokenizers";

import { charsmapNormalizer } from "./charsmap.js";

export class Tokenizer {
  #engine;

  /** @param {string} definition The text of a tokenizer.json. */
  constructor(definition) {
    this.#engine = new Engine(JSON.parse(definition, withUnicodeSpaces), {
      clean_up_tokenization_spaces: false, // Where that is wanted, it is a step of the decoder.
    });
    const { normalizer, pre_tokenizer: splitter, decoder } = this.#engine;
    for (const step of normalizer?.normalizers ?? [normalizer]) {
      if (step?.charsmap) step.normalize = charsmapNormalizer(step.charsmap);
    }
    for (const step of decoder?.decoders ?? []) {
      if (step instanceof ByteFallbackDecoder) step.text_decoder = { decode: spellBytes };
    }
    if (splitter?.use_regex) {
      // Byte-level BPE, whose built-in pattern has JavaScript's white space too.
      const source = splitter.pattern.source
        .replaceAll("\\s", "\\p{White_Space}")
        .replaceAll("\\S", "\\P{White_Space}");
      splitter.pattern = new RegExp(source, "gu");
    }
  }

  /** The ids of a text, with the tokens that frame it. */
  encode(text) {
    return this.#engine.encode(text).ids;
  }

  /** The text of ids, without special tokens and ids that have no piece. */
  decode(ids) {
    const known = ids.filter((id) => this.#engine.id_to_token(id) !== undefined);
    return known.length ? this.#engine.decode(known, { skip_special_tokens: true }) : "";
  }
}

/** JavaScript's white space has U+FEFF, not U+0085. The library mends it in given patterns. */
function withUnicodeSpaces(key, step) {
  return step?.type === "WhitespaceSplit"
    ? { type: "Split", pattern: { Regex: "\\S+" }, behavior: "Removed", invert: true }
    : step;
}

/** In Python, a run of byte tokens that is not UTF-8 gives one U+FFFD for each of them. */
function spellBytes(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return "\ufffd".repeat(bytes.length);
  }
}
