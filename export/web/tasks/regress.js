// Regression: a number for a text or for a pair of texts.

import { checkOptions } from "../checks.js";
import { TextOrPairModel } from "./text-or-pair.js";

export class Regressor extends TextOrPairModel {
  static task = "regress";

  async estimate(text, options = {}) {
    checkOptions(options, []);
    const ids = this._encodeTextOrPair(text);
    return ids ? (await this._forward(ids, options.signal))[0] : NaN;
  }

  async _relevance(query, documents, signal) {
    const values = await this._pairOutputs(query, documents, signal);
    return values.map((value) => value ?? -Infinity);
  }
}
