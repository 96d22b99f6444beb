// A tokenizer.json, run as Python runs it. Hugging Face's JavaScript library finds the subwords and
// decodes them. It keeps no offsets, so the steps before the subwords are those of `text/`.

import { ByteFallbackDecoder, Tokenizer as Engine } from "@huggingface/tokenizers";

import { addedTokenSplitter } from "./text/added-tokens.js";
import { Aligned } from "./text/aligned.js";
import { normalizerOf } from "./text/normalizers.js";
import { preTokenizerOf } from "./text/pre-tokenizers.js";
import { subwordsOf } from "./text/subwords.js";

export class Tokenizer {
  #engine;
  #normalize;
  #splitWords;
  #subwords;
  #splitRaw;
  #splitNormalized;
  #trimming;

  /** @param {string} definition The text of a tokenizer.json. */
  constructor(definition) {
    const fields = JSON.parse(definition);
    this.#engine = new Engine(
      { ...fields, normalizer: null, pre_tokenizer: null },
      { clean_up_tokenization_spaces: false }, // Where that is wanted, it is a step of the decoder.
    );
    mendDecoder(this.#engine.decoder);
    this.#normalize = normalizerOf(fields.normalizer);
    this.#splitWords = preTokenizerOf(fields.pre_tokenizer);
    this.#subwords = subwordsOf(this.#engine.model);

    const [raw, normalized] = [new Map(), new Map()];
    for (const token of fields.added_tokens) {
      if (token.normalized) normalized.set(this.#normalize(Aligned.of(token.content)).text, token);
      else raw.set(token.content, token);
    }
    this.#splitRaw = addedTokenSplitter(raw);
    this.#splitNormalized = addedTokenSplitter(normalized);
    const processors = fields.post_processor?.processors ?? [fields.post_processor];
    this.#trimming = processors.find((step) => step?.trim_offsets);

    this.kind = fields.model.type;
    this.frame = frameOf(this.#engine);
    this.specialTokens = fields.added_tokens.filter((x) => x.special).map((x) => x.content);
  }

  /** The ids of a text, with the tokens that frame it. */
  encode(text) {
    return [...this.frame.opening, ...this.encodeUnframed(text), ...this.frame.closing];
  }

  encodeUnframed(text) {
    return this.tokenize(text).map(({ id }) => id);
  }

  /** The tokens inside the frame. Each has its `id`, its `span` of `text` and its `word`'s index. */
  tokenize(text) {
    const tokens = [];
    let word = 0;
    for (const pieces of this.#piecesByWord(text)) {
      for (const { piece, span, id = this.idOf(piece) } of pieces) {
        const shown = this.#trimming ? trimmed(text, piece, span, this.#trimming) : span;
        tokens.push({ id, span: shown, word });
      }
      word += 1;
    }
    return tokens;
  }

  /** The text of ids, without those that have no piece, and by default without special tokens. */
  decode(ids, withSpecialTokens = false) {
    const known = ids.filter((id) => this.#engine.id_to_token(id) !== undefined);
    if (!known.length) return "";
    return this.#engine.decode(known, { skip_special_tokens: !withSpecialTokens });
  }

  /** An entry of the vocabulary, or "". */
  piece(id) {
    return this.#engine.id_to_token(id) ?? "";
  }

  idOf(piece) {
    return this.#engine.token_to_id(piece);
  }

  *#piecesByWord(text) {
    for (const raw of this.#splitRaw(Aligned.of(text))) {
      const parts = raw.added ? [raw] : this.#splitNormalized(this.#normalize(raw.part));
      for (const { part, added } of parts) {
        if (added) yield [{ id: added.id, piece: part.text, span: part.span() }];
        else yield* this.#splitWords(part).map(this.#subwords);
      }
    }
  }
}

/** The ids that go before a text, between the two of a pair, and after. */
function frameOf(engine) {
  const [first, second] = [Symbol(), Symbol()];
  const framed = (...texts) => engine.post_processor?.(...texts).tokens ?? [first];
  const [one, two] = [framed([first]), framed([first], [second])];
  const ids = (pieces) => pieces.map((piece) => engine.token_to_id(piece));
  return {
    opening: ids(one.slice(0, one.indexOf(first))),
    middle: two.includes(second) ? ids(two.slice(two.indexOf(first) + 1, two.indexOf(second))) : [],
    closing: ids(one.slice(one.indexOf(first) + 1)),
  };
}

/** `trim_offsets`: a span loses a character for each space at that end of its piece. */
function trimmed(text, piece, [start, end], { add_prefix_space: addsSpace }) {
  const characters = Array.from(text.slice(start, end));
  const isText = (character) => !/[\u0120\p{White_Space}]/u.test(character);
  const count = (letters) => (letters.some(isText) ? letters.findIndex(isText) : letters.length);
  const [leading, trailing] = [count([...piece]), count([...piece].reverse())];
  const isAddedSpace = addsSpace && start === 0 && leading === 1;
  const before = characters.splice(0, isAddedSpace ? 0 : leading).join("");
  const after = trailing ? characters.slice(-trailing).join("") : "";
  return [start + before.length, end - after.length];
}

function mendDecoder(decoder) {
  for (const step of decoder?.decoders ?? (decoder ? [decoder] : [])) {
    if (step instanceof ByteFallbackDecoder) step.text_decoder = { decode: spellBytes };
    if (step.config.type === "Metaspace") step.decode_chain = withSpaces(step.config);
  }
}

/** In Python, a run of byte tokens that is not UTF-8 gives one U+FFFD for each of them. */
function spellBytes(bytes) {
  try {
    return new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    return "\ufffd".repeat(bytes.length);
  }
}

/** In Python, the first piece loses all its word marks, unless the tokenizer never adds one. */
function withSpaces({ replacement, prepend_scheme: scheme }) {
  const space = (index) => (index || scheme === "never" ? " " : "");
  return (pieces) => pieces.map((piece, index) => piece.replaceAll(replacement, space(index)));
}
