// Regression: a number for a text or for a pair of texts.

import { checkOptions } from "../checks.js";
import { TextOrPairModel } from "./text-or-pair.js";

export class Regressor extends TextOrPairModel {
  static task = "regress";

  async estimate(text, options = {}) {
    checkOptions(options, []);
    const [value] = await this._forward(this._encodeTextOrPair(text), options.signal);
    return value;
  }

  _relevance(query, documents, signal) {
    return this._pairOutputs(query, documents, signal);
  }
}
