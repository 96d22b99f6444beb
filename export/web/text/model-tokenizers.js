// What the tasks need of a tokenizer beyond its tokenizer.json, as in `inputs/tokenizer.py`.

import { Tokenizer } from "../tokenizer.js";
import { SPACES, strip, stripStart } from "./patterns.js";
import { byteOf } from "./subwords.js";

const MASK = "[MASK]"; // How callers write a mask, whatever the vocabulary calls it.
const GLUE = "\u{10ffff}"; // No vocabulary has it. Text straight behind it does not begin a word.
const [PAD_ID, START_ID, END_ID, UNKNOWN_ID] = [0, 1, 2, 3];

// A word: a run of letters and digits, or any other character with the marks on it. In scripts that
// put no spaces between words, each character is one.
const UNSPACED = ["Han", "Hiragana", "Katakana", "Thai", "Lao", "Khmer", "Myanmar"];
const LETTER = `(?:[^\\P{L}${UNSPACED.map((name) => `\\p{sc=${name}}`).join("")}]|\\p{N})`;
const MARK = String.raw`[\p{M}\xad\u200c\u200d]`;
const WORD = new RegExp(`${LETTER}(?:${LETTER}|${MARK})*|[^${SPACES}]${MARK}*`, "gu");

/** `settings` are the manifest's `tokenizer_settings`, which only a checkpoint has. */
export function modelTokenizer(definition, settings) {
  return settings ? new CheckpointTokenizer(definition, settings) : new OwnTokenizer(definition);
}

/** One that `kx.Tokenizer.train` made. */
class OwnTokenizer extends Tokenizer {
  frame = { opening: [], middle: [END_ID], closing: [END_ID] };
  padId = PAD_ID;
  unknownId = UNKNOWN_ID;
  endIds = [END_ID];
  maskId = START_ID;
  languages = {};

  /** Whether its texts had more letters than it has room for, so that bytes spell some. */
  get isCrowded() {
    const pieces = [];
    while (this.piece(pieces.length)) pieces.push(this.piece(pieces.length));
    const letters = pieces.filter((piece) => Array.from(piece).length === 1);
    return pieces.includes("<0x00>") && 3 * letters.length > pieces.length;
  }

  /** The tokenizer of what a translator writes. */
  forTargets() {
    return this;
  }

  /** `decode`, with U+FFFD for each unknown token. */
  spell(ids) {
    return this.decode(ids);
  }

  /** `encode`, with `maskId` for each `[MASK]` and for any space before it. */
  encodeMasked(text) {
    const [first, ...later] = text.replaceAll(` ${MASK}`, MASK).split(MASK);
    const skipped = this.encodeUnframed(GLUE).length;
    const rest = later.flatMap((x) => [START_ID, ...this.encodeUnframed(GLUE + x).slice(skipped)]);
    return [...this.encodeUnframed(first), ...rest, END_ID];
  }

  /** The tokens inside the frame. Here each has the span of its whole word. */
  spannedTokens(text) {
    return wordSpans(text).flatMap((span) =>
      this.encodeUnframed(text.slice(...span)).map((id) => ({ id, span })),
    );
  }

  /** The framed `ids`, and `words`, each with its `span` and the index of its `first` token. */
  splitWords(text) {
    const [ids, words] = [[], []];
    for (const span of wordSpans(text)) {
      words.push({ span, first: ids.length });
      for (const id of this.encodeUnframed(text.slice(...span))) ids.push(id);
    }
    return { ids: [...ids, END_ID], words };
  }

  /** The text of tokens that follow others, without a last character that is cut short. */
  continuation(ids) {
    let end = ids.length;
    for (const [later, id] of ids.slice(-3).reverse().entries()) {
      const size = characterSize(this.piece(id));
      if (size > later + 1) end -= later + 1;
      if (size) break;
    }
    // Behind a token of one character, a leading space is not stripped.
    return this.decode([UNKNOWN_ID, ...ids.slice(0, end)]).slice(1);
  }
}

/** One that came with a checkpoint. Its methods mean what `OwnTokenizer`'s do. */
class CheckpointTokenizer extends Tokenizer {
  #plainId = 0; // Some token that is whole text.
  #settings;
  #targets;
  isCrowded = false;

  constructor(definition, settings) {
    super(definition);
    this.#settings = settings;
    this.padId = settings.pad_id;
    this.endIds = settings.end_ids ?? [];
    this.languages = settings.languages ?? {};
    this.chatTemplate = settings.chat_template;
    this.namedTokens = settings.named_tokens ?? {};
    this.unknownId = this.idOf(this.namedTokens.unk_token);
    this.maskId = this.idOf(this.namedTokens.mask_token);
    const isPlain = (id) => /^[\p{L}\p{N}]+$/u.test(strip(this.decode([id])));
    while (this.#plainId < settings.size && !isPlain(this.#plainId)) this.#plainId += 1;
  }

  forTargets() {
    const { target_definition: definition, ...rest } = this.#settings;
    return (this.#targets ??= definition ? new CheckpointTokenizer(definition, rest) : this);
  }

  spell(ids) {
    const { unknownId, namedTokens } = this;
    if (!ids.includes(unknownId) || this.endIds.includes(unknownId)) return this.decode(ids);
    const shown = ids.filter((id) => id === unknownId || !this.specialTokens.includes(this.piece(id)));
    return this.decode(shown, true).replaceAll(namedTokens.unk_token, "\ufffd");
  }

  encodeMasked(text) {
    return this.encode(text.split(MASK).join(this.namedTokens.mask_token));
  }

  /** A span leaves out leading white space, so that of a space alone is empty. */
  spannedTokens(text) {
    return this.tokenize(text).map(({ id, word, span: [start, end] }) => {
      return { id, word, span: [end - stripStart(text.slice(start, end)).length, end] };
    });
  }

  /**
   * Words are the tokenizer's own. All but WordPiece leave punctuation and scripts without spaces
   * inside theirs, so there a token that begins one of our words begins a word too.
   */
  splitWords(text) {
    const { opening, closing } = this.frame;
    const tokens = this.spannedTokens(text);
    const starts = new Set(this.kind === "WordPiece" ? [] : wordSpans(text).map(([x]) => x));
    const words = [];
    let previous = null;
    for (const [index, { word, span }] of tokens.entries()) {
      const [start, end] = span;
      if (start === end) continue;
      // Several tokens may share a character, such as its bytes.
      const isPastLastWord = !words.length || start >= words.at(-1).span[1];
      if ((word !== previous || starts.has(start)) && isPastLastWord) {
        words.push({ span, first: opening.length + index });
      }
      words.at(-1).span[1] = end;
      previous = word;
    }
    return { ids: [...opening, ...tokens.map(({ id }) => id), ...closing], words };
  }

  continuation(ids) {
    // Behind another token, a leading space is not stripped.
    return this.decode([this.#plainId, ...ids]).slice(this.decode([this.#plainId]).length);
  }
}

export function wordSpans(text) {
  return Array.from(text.matchAll(WORD), ({ 0: word, index }) => [index, index + word.length]);
}

/** How many tokens spell the character that `piece` begins, or 0 if it is a later byte. */
function characterSize(piece) {
  const byte = byteOf(piece) ?? 0;
  if (byte < 0x80) return 1;
  if (byte < 0xc0) return 0;
  if (byte < 0xe0) return 2;
  return byte < 0xf0 ? 3 : 4;
}
