// Sentence embedding: a vector for each text.

import { checkCount, checkOptions, checkText } from "../checks.js";
import { sum } from "../numbers.js";
import { RankingModel } from "./ranking.js";

const DOCUMENT_NAMES = ["document", "passage", "corpus"]; // Checkpoints use any of them.

// A distance is negated, so that higher is always closer.
const SIMILARITIES = {
  cosine: (a, b) => dot(unit(a), unit(b)),
  dot,
  euclidean: (a, b) => -Math.sqrt(sum(a.map((value, index) => (value - b[index]) ** 2))),
  manhattan: (a, b) => -sum(a.map((value, index) => Math.abs(value - b[index]))),
};

export class SentenceEncoder extends RankingModel {
  static task = "embed";

  #hasWarned = false;

  async embed(text, options = {}) {
    checkOptions(options, ["prompt", "dimensions"]);
    const { prompt, dimensions, signal } = options;
    checkCount(dimensions, "dimensions");
    const ids = this._encode(text, "The text", this.#promptText(prompt));
    const vector = await this._forward(ids, signal);
    if (dimensions === undefined) return vector;
    if (dimensions > vector.length) {
      throw new Error(`dimensions is ${dimensions}, but the vectors have ${vector.length}.`);
    }
    const kept = vector.slice(0, dimensions);
    return this.manifest.normalize === false ? kept : unit(kept);
  }

  async _relevance(query, documents, signal) {
    const before = this.#promptText("document");
    const rows = [
      this._encode(query, "The query", this.#promptText("query")),
      ...documents.map((text, index) => this._encode(text, `Document ${index + 1}`, before)),
    ];
    const [asking, ...found] = await this._forwardEach(rows, signal);
    const similarity = SIMILARITIES[this.manifest.similarity ?? "cosine"];
    return found.map((vector) => similarity(asking, vector));
  }

  /** `prompt` is the name of one of the model's prompts, or else the text itself. */
  #promptText(prompt) {
    const prompts = new Map(Object.entries(this.manifest.prompts ?? {}));
    const usual = prompts.get(this.manifest.default_prompt) ?? "";
    if (prompt === undefined) return usual;
    checkText(prompt, "The prompt");
    if (prompts.has(prompt)) return prompts.get(prompt);
    if (prompt === "query") return usual;
    if (DOCUMENT_NAMES.includes(prompt)) {
      return prompts.get(DOCUMENT_NAMES.find((name) => prompts.has(name))) ?? usual;
    }
    if (/^\w+$/.test(prompt) && !this.#hasWarned) {
      this.#hasWarned = true;
      console.warn(`"${prompt}" names none of the model's prompts, so that word is put first.`);
    }
    return prompt;
  }
}

function dot(a, b) {
  return sum(a.map((value, index) => value * b[index]));
}

function unit(vector) {
  const length = Math.max(Math.sqrt(dot(vector, vector)), 1e-12);
  return vector.map((value) => value / length);
}
