// Classification: labels for a text or for a pair of texts.

import { checkCount, checkFlag, checkOptions, checkText } from "../checks.js";
import { sigmoid } from "../numbers.js";
import { strip } from "../text/patterns.js";
import { predictions } from "./classes.js";
import { TextOrPairModel } from "./text-or-pair.js";

const TEMPLATE = "This example is {}.";
const NO_LABELS = { labels: [], logits: [] }; // For a blank text.
const ACTIVATIONS = { linear: (logit) => logit, tanh: Math.tanh, sigmoid };

export class Classifier extends TextOrPairModel {
  static task = "classify";

  async classify(text, options = {}) {
    checkOptions(options, ["top_k", "candidates", "template", "independent"]);
    checkCount(options.top_k, "top_k");
    checkFlag(options.independent, "independent");
    const isZeroShot = options.candidates !== undefined;
    const { labels, logits, isAlone } = isZeroShot
      ? await this.#judgeCandidates(text, options)
      : await this.#judgeOwnLabels(text, options);
    const givesSeveral = isZeroShot ? options.independent : this.manifest.multi_label;
    if (!labels.length && !givesSeveral && !options.top_k) return [{ label: null, score: 0 }];
    return predictions(labels, logits, givesSeveral, options.top_k, isAlone);
  }

  async _relevance(query, documents, signal) {
    const { labels, activation } = this.manifest;
    if (labels.length !== 1) {
      throw new Error(`Ranking needs one output, but the model has ${labels.length} labels.`);
    }
    const logits = await this._pairOutputs(query, documents, signal);
    const activate = ACTIVATIONS[activation ?? "sigmoid"];
    return logits.map((logit) => (logit === null ? -Infinity : activate(logit)));
  }

  async #judgeOwnLabels(text, { template, independent, signal }) {
    if (template !== undefined || independent) {
      throw new Error("template and independent go with candidates.");
    }
    const ids = this._encodeTextOrPair(text);
    if (!ids) return NO_LABELS;
    return { labels: this.manifest.labels, logits: Array.from(await this._forward(ids, signal)) };
  }

  /** A candidate's logit is that of entailment, less that of contradiction if it stands alone. */
  async #judgeCandidates(text, { candidates, template = TEMPLATE, independent, signal }) {
    checkText(text, "The text");
    checkCandidates(candidates, template);
    const isAlone = independent || candidates.length === 1; // Among itself, one would always win.
    const follows = this.#labelIndex(/^entail/i);
    const clashes = isAlone ? this.#labelIndex(/^(contradict|not|non)/i) : null;
    const hypotheses = candidates.map((label) => template.split("{}").join(label));
    const rows = hypotheses.map((hypothesis) => this._encodeTextOrPair([text, hypothesis]));
    if (!rows.some(Boolean)) return NO_LABELS;
    const outputs = await this._forwardEach(rows, signal);
    const logitOf = (own) => (own ? own[follows] - (isAlone ? own[clashes] : 0) : -Infinity);
    return { labels: candidates, logits: outputs.map(logitOf), isAlone };
  }

  #labelIndex(pattern) {
    const { labels } = this.manifest;
    const matching = labels.filter((label) => pattern.test(label));
    if (matching.length !== 1) {
      throw new Error(
        "candidates need a model that was trained on entailment and contradiction, but its " +
          `labels are ${labels.slice(0, 5).join(", ")}.`,
      );
    }
    return labels.indexOf(matching[0]);
  }
}

function checkCandidates(candidates, template) {
  if (!Array.isArray(candidates)) throw new TypeError("candidates must be an array of strings.");
  for (const label of candidates) checkText(label, "A candidate");
  if (!candidates.length || new Set(candidates).size < candidates.length || !candidates.every(strip)) {
    throw new Error("candidates must hold at least one label, none blank and none twice.");
  }
  checkText(template, "The template");
  if (!template.includes("{}")) {
    throw new Error(`template needs {} for the label, as in "${TEMPLATE}".`);
  }
}
