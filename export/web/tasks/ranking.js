// Ranking documents for a query, by whatever a task has for their relevance.

import { checkCount, checkOptions, checkText } from "../checks.js";
import { TextModel } from "../text-model.js";
import { bestIndices } from "../numbers.js";

/** A subclass has `_relevance(query, documents, signal)`, which gives a score for each. */
export class RankingModel extends TextModel {
  async rank(query, documents, options = {}) {
    checkOptions(options, ["top_k"]);
    checkCount(options.top_k, "top_k");
    checkText(query, "The query");
    if (!Array.isArray(documents)) throw new TypeError("The documents must be an array of strings.");
    const scores = await this._relevance(query, documents, options.signal);
    const order = bestIndices(scores, options.top_k);
    return order.map((index) => ({ index, score: scores[index], text: documents[index] }));
  }

  /** `_forward` for each row of ids. Null, which stands for a blank text, gives null. */
  async _forwardEach(rows, signal) {
    const outputs = [];
    for (const ids of rows) outputs.push(ids && (await this._forward(ids, signal)));
    return outputs;
  }
}
