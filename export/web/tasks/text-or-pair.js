// What the tasks share whose input is a text, or a pair of texts that are read together.

import { checkText } from "../checks.js";
import { isBlank } from "../text/patterns.js";
import { RankingModel } from "./ranking.js";

export class TextOrPairModel extends RankingModel {
  /** The ids, or null if the text or a side of the pair is blank. */
  _encodeTextOrPair(text) {
    if (!Array.isArray(text)) return this.#encodeSide(text, "The text");
    if (text.length !== 2) {
      throw new TypeError(`A pair must hold two strings, but holds ${text.length}.`);
    }
    const first = this.#encodeSide(text[0], "The first text");
    return this.#joined(first, this.#encodeSide(text[1], "The second text"), "The pair");
  }

  /** The model's first output for the query with each document, or null if either is blank. */
  async _pairOutputs(query, documents, signal) {
    const first = this.#encodeSide(query, "The query");
    const rows = documents.map((document, index) => {
      const second = this.#encodeSide(document, `Document ${index + 1}`);
      return this.#joined(first, second, `The query with document ${index + 1}`);
    });
    return (await this._forwardEach(rows, signal)).map((outputs) => outputs && outputs[0]);
  }

  #encodeSide(text, subject) {
    checkText(text, subject);
    if (isBlank(text)) return null;
    const ids = this._encode(text, subject);
    return this._readsAsBlank(text, ids) ? null : ids;
  }

  #joined(first, second, subject) {
    if (!first || !second) return null;
    const { opening, middle, closing } = this.tokenizer.frame;
    const unclosed = first.slice(0, first.length - closing.length);
    return this._fitting([...unclosed, ...middle, ...second.slice(opening.length)], subject);
  }
}
