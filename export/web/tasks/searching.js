// What the tasks that write text by a search share. The search itself is in the graph.

import { Model, WHY_NOT_FINITE } from "../model.js";
import { tensor } from "../tensors.js";

const IMPOSSIBLE = -1e9; // The graph's minus infinity.
const LOWEST_TEMPERATURE = 0.001; // Any under it is greedy.
const SAMPLING = ["temperature", "top_k", "top_p", "min_p"]; // Each turns `do_sample` on.
const FLAGS = ["do_sample", "shortlist"]; // They also take true and false.

/** The search options, and the least and the most that each may be. */
export const SEARCH_OPTIONS = {
  num_beams: [1, 1024],
  max_new_tokens: [1, 1_000_000],
  min_new_tokens: [0, 1_000_000],
  length_penalty: [-10, 10],
  length_penalty_offset: [0, 1000],
  do_sample: [0, 1],
  temperature: [0, 1000],
  top_k: [0, 1_000_000],
  top_p: [0, 1],
  min_p: [0, 1],
  seed: [0, 2 ** 31 - 1],
  repetition_penalty: [0.01, 100],
  no_repeat_ngram_size: [0, 100],
  shortlist: [0, 1],
};

export class SearchModel extends Model {
  /** The value of each scalar input: the model's own, changed by the search options in `given`. */
  _searchOptions(given) {
    const changes = {};
    for (const name of Object.keys(SEARCH_OPTIONS)) {
      if (given[name] !== undefined) changes[name] = this.#checked(name, given[name]);
    }
    if (changes.temperature < LOWEST_TEMPERATURE) {
      delete changes.temperature;
      changes.num_beams ??= 1;
      changes.do_sample = 0;
    }
    if (SAMPLING.some((name) => name in changes)) changes.do_sample ??= 1;

    const options = {};
    for (const [name, { data, dims }] of Object.entries(this._defaults)) {
      if (!dims.length) options[name] = changes[name] ?? Number(data[0]);
    }
    if (options.do_sample) options.num_beams = changes.num_beams ?? 1;
    if (options.do_sample && options.num_beams > 1) {
      throw new Error("This search samples, which needs num_beams to be 1.");
    }
    if (options.max_new_tokens && options.min_new_tokens > options.max_new_tokens) {
      if ("min_new_tokens" in changes) {
        throw new Error(`min_new_tokens cannot exceed max_new_tokens (${options.max_new_tokens}).`);
      }
      options.min_new_tokens = options.max_new_tokens;
    }
    return options;
  }

  /**
   * One search's `outputs`, its `tokens` up to the end token and without padding, and its `length`
   * with the end token, or null if it has none.
   */
  async _search(ids, options, feeds, signal) {
    const scalars = Object.entries(options).map(([name, value]) => [
      name,
      tensor(this._defaults[name].type, [value], []),
    ]);
    const outputs = await this._run(ids, { ...Object.fromEntries(scalars), ...feeds }, signal);
    if (!(outputs.scores.data[0] > IMPOSSIBLE / 2)) {
      const bans = " Or else no_repeat_ngram_size has ruled out every token.";
      const other = options.no_repeat_ngram_size ? bans : "";
      throw new Error(`The model's scores are not finite. ${WHY_NOT_FINITE}${other}`);
    }
    const { endIds, padId } = this.tokenizer;
    const written = Array.from(outputs.sequences.data, Number);
    const end = written.findIndex((id) => endIds.includes(id));
    const tokens = (end < 0 ? written : written.slice(0, end)).filter((id) => id !== padId);
    return { outputs, tokens, length: end < 0 ? null : end + 1 };
  }

  #checked(name, given) {
    // A file without a shortlist has nothing to turn off.
    if (!this._defaults[name] && name !== "shortlist") {
      throw new Error(`This export has no ${name} option. Export the model again.`);
    }
    const value = FLAGS.includes(name) && typeof given === "boolean" ? Number(given) : given;
    const [low, high] = SEARCH_OPTIONS[name];
    const whole = this._defaults[name]?.type !== "float32";
    if (!((whole ? Number.isInteger : Number.isFinite)(value) && low <= value && value <= high)) {
      const kind = whole ? "an integer" : "a number";
      throw new Error(`${name} must be ${kind} from ${low} to ${high}.`);
    }
    return value;
  }
}
