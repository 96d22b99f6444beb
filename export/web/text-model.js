// What the tasks share that have a tokenizer: a text's ids, and checks of its length.

import { checkText, InputError } from "./checks.js";
import { Model } from "./model.js";
import { idFeeds } from "./tensors.js";
import { isBlank } from "./text/patterns.js";

// No token spells more characters than this, so a longer text need not be tokenized to be refused.
export const MAX_CHARACTERS_PER_TOKEN = 64;
const MAX_CHARACTERS = 4_000_000;

export class TextModel extends Model {
  _feeds(ids) {
    return idFeeds(ids);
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

  #tooLong(subject, size) {
    const limit = `the model takes at most ${this._maxInputLength} tokens`;
    return new InputError(`${subject} has ${size}, but ${limit}. Split it.`);
  }
}
