// Filling masks: the likeliest tokens for each `[MASK]` in a text.

import { checkCount, checkOptions } from "../checks.js";
import { TextModel } from "../text-model.js";
import { bestIndices, rowOf, softmax } from "../numbers.js";
import { strip } from "../text/patterns.js";

const TOP_K = 5;

export class MaskedLanguageModel extends TextModel {
  static task = "fill";

  async fill(text, options = {}) {
    checkOptions(options, ["top_k"]);
    checkCount(options.top_k, "top_k");
    this._checkCharacters(text, "The text");
    const ids = this._fitting(this.tokenizer.encodeMasked(text), "The text");
    const masks = ids.filter((id) => id === this.tokenizer.maskId);
    if (!masks.length) return [];
    const logits = await this._forward(ids, options.signal);
    return masks.map((_, index) => {
      const chances = softmax(rowOf(logits, index, logits.length / masks.length));
      const best = bestIndices(chances, options.top_k ?? TOP_K);
      return best.map((id) => ({ text: this.#spelling(id), score: chances[id] }));
    });
  }

  #spelling(id) {
    return strip(this.tokenizer.continuation([id])) || this.tokenizer.piece(id);
  }
}
