// Sentence embedding: a vector for each text.

import { checkCount, checkFlag, checkOptions, checkText, InputError } from "../checks.js";
import { sum } from "../numbers.js";
import { isBlank } from "../text/patterns.js";
import { RankingModel } from "./ranking.js";

const MAX_TEXT_LENGTH = 250_000;
const DOCUMENT_NAMES = ["document", "passage", "corpus"]; // Checkpoints use any of them.
// E5's model card has its users write these themselves, so a text may have one already.
const E5_PROMPTS = ["query: ", "passage: "];
const INSTRUCTION = "Instruct: {task}\nQuery: "; // Only the user knows the task.

// A distance is negated, so that higher is always closer.
const SIMILARITIES = {
  cosine: (a, b) => dot(unit(a), unit(b)),
  dot,
  euclidean: (a, b) => -Math.sqrt(sum(a.map((value, index) => (value - b[index]) ** 2))),
  manhattan: (a, b) => -sum(a.map((value, index) => Math.abs(value - b[index]))),
};

export class SentenceEncoder extends RankingModel {
  static task = "embed";

  async embed(text, options = {}) {
    checkOptions(options, ["prompt", "dimensions", "truncate"]);
    const { prompt, dimensions, truncate, signal } = options;
    checkFlag(truncate, "truncate");
    checkCount(dimensions, "dimensions");
    const windows = this.#windows(text, "The text", this.#promptText(prompt), truncate);
    const vector = (await this.#vector(windows, signal)) ?? (await this.#zeros(signal));
    if (dimensions === undefined) return vector;
    if (dimensions > vector.length) {
      throw new Error(`dimensions is ${dimensions}, but the vectors have ${vector.length}.`);
    }
    const kept = vector.slice(0, dimensions);
    return this.manifest.normalize === false ? kept : unit(kept);
  }

  async _relevance(query, documents, signal) {
    const before = this.#promptText("document");
    const asked = this.#windows(query, "The query", this.#promptText("query"));
    const each = documents.map((text, index) => this.#windows(text, `Document ${index + 1}`, before));
    const similarity = SIMILARITIES[this.manifest.similarity ?? "cosine"];
    const [asking, scores] = [await this.#vector(asked, signal), []];
    for (const windows of each) {
      const vector = asking && (await this.#vector(windows, signal));
      scores.push(vector ? similarity(asking, vector) : -Infinity);
    }
    return scores;
  }

  get _maxInputLength() {
    return MAX_TEXT_LENGTH;
  }

  /** Each has its `ids`, with the prompt's, and its `share` of the text. A blank text has none. */
  #windows(text, subject, prompt, truncate = false) {
    checkText(text, subject);
    if (isBlank(text)) return [];
    const { tokenizer, manifest } = this;
    const { opening, closing } = tokenizer.frame;
    const before = hasPrompt(text, prompt) ? "" : prompt;
    const ids = truncate
      ? this._encodeCut(before + text, manifest.max_length)
      : this._encode(text, subject, before);
    // The prompt's last space belongs to the text's first token.
    const head = opening.length + tokenizer.encodeUnframed(prompt.replace(/ +$/, "")).length;
    const body = ids.slice(head, ids.length - closing.length);
    const mayBeBlank = !body.length || ids.includes(tokenizer.unknownId);
    if (mayBeBlank && this._readsAsBlank(text, prompt ? tokenizer.encode(text) : ids)) return [];
    if (ids.length <= manifest.max_length) return [{ ids, share: 1 }];

    const room = manifest.max_length - head - closing.length;
    if (room < Math.max(head - opening.length, 1)) {
      throw new InputError(
        `${subject} has ${ids.length} tokens, but the model takes at most ${manifest.max_length} ` +
          "tokens. Its prompt is too long to repeat in several windows.",
      );
    }
    return Array.from({ length: Math.ceil(body.length / room) }, (_, index) => {
      const part = body.slice(index * room, (index + 1) * room);
      return { ids: [...ids.slice(0, head), ...part, ...closing], share: part.length / body.length };
    });
  }

  /** The weighted mean of the windows' vectors, or undefined if there is no window. */
  async #vector(windows, signal) {
    const vectors = await this._forwardEach(windows.map(({ ids }) => ids), signal);
    if (vectors.length <= 1) return vectors[0];
    const average = (valueOf) => sum(vectors.map((x, index) => windows[index].share * valueOf(x)));
    const mean = vectors[0].map((_, place) => average((vector) => vector[place]));
    if (this.manifest.normalize === false) return mean;
    const length = average((vector) => Math.sqrt(dot(vector, vector))); // Under 1 with truncate_dim.
    return unit(mean).map((value) => value * length);
  }

  /** Only the graph knows the vectors' width. */
  async #zeros(signal) {
    const { length } = await this._forward(this.tokenizer.encode("a"), signal);
    return new Float32Array(length);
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
    if (/^\w+$/.test(prompt)) {
      throw new Error(
        `The model has no prompt named "${prompt}". To put that word first, end it with a space.`,
      );
    }
    return prompt;
  }
}

function hasPrompt(text, prompt) {
  if (prompt !== INSTRUCTION) {
    return E5_PROMPTS.includes(prompt) && E5_PROMPTS.some((mark) => text.startsWith(mark));
  }
  if (text.startsWith("Instruct: ")) return true;
  throw new Error(
    "This model needs an instruction before each query. Export it with a query_prompt, or begin " +
      `the query with ${JSON.stringify(INSTRUCTION)}, in which {task} describes your search.`,
  );
}

function dot(a, b) {
  return sum(a.map((value, index) => value * b[index]));
}

function unit(vector) {
  const length = Math.max(Math.sqrt(dot(vector, vector)), 1e-12);
  return vector.map((value) => value / length);
}
