// Image classification: labels for a picture.

import { checkCount, checkOptions } from "../checks.js";
import { pixelsOf } from "../media/pictures.js";
import { Model } from "../model.js";
import { predictions } from "./classes.js";

export class ImageClassifier extends Model {
  static task = "classify-image";

  async classify(image, options = {}) {
    checkOptions(options, ["top_k"]);
    checkCount(options.top_k, "top_k");
    const { labels, multi_label: isMultiLabel, image_processing: processing } = this.manifest;
    const logits = await this._forward(await pixelsOf(image, processing), options.signal);
    return predictions(labels, Array.from(logits), isMultiLabel, options.top_k);
  }

  _feeds({ data, width, height, channels }) {
    return { pixels: { type: "uint8", data: new Uint8Array(data), dims: [1, height, width, channels] } };
  }
}
