// What the tasks share whose input is a text, or a pair of texts that are read together.

import { RankingModel } from "./ranking.js";

export class TextOrPairModel extends RankingModel {
  _encodeTextOrPair(text) {
    if (!Array.isArray(text)) return this._encode(text, "The text");
    if (text.length !== 2) {
      throw new TypeError(`A pair must hold two strings, but holds ${text.length}.`);
    }
    const first = this._encode(text[0], "The first text");
    return this.#joined(first, this._encode(text[1], "The second text"), "The pair");
  }

  /** The model's first output for the query with each document. */
  async _pairOutputs(query, documents, signal) {
    const first = this._encode(query, "The query");
    const rows = documents.map((document, index) => {
      const second = this._encode(document, `Document ${index + 1}`);
      return this.#joined(first, second, `The query with document ${index + 1}`);
    });
    return (await this._forwardEach(rows, signal)).map(([output]) => output);
  }

  #joined(first, second, subject) {
    const { opening, middle, closing } = this.tokenizer.frame;
    const unclosed = first.slice(0, first.length - closing.length);
    return this._fitting([...unclosed, ...middle, ...second.slice(opening.length)], subject);
  }
}
