// What the tasks that write text by a search share.

import { WHY_NOT_FINITE } from "../model.js";
import { tensor } from "../tensors.js";
import { TextModel } from "../text-model.js";
import { OLDER_OPTIONS } from "./older-options.js";

const IMPOSSIBLE = -1e9; // The graph's minus infinity.
const LOWEST_TEMPERATURE = 0.001; // Any under it is greedy.
const SAMPLING = ["temperature", "top_k", "top_p", "min_p"]; // Each turns `do_sample` on.
const SHORTCUTS = ["shortlist", "speculate"]; // A file that lacks one has nothing to turn off.

export class SearchModel extends TextModel {
  #table = this.manifest.option_table ?? OLDER_OPTIONS;

  /** The search options that a call may give. A method has one result, so it cannot ask for more. */
  get _optionNames() {
    return Object.keys(this.#table).filter((name) => name !== "num_return_sequences");
  }

  /** The value of each option: the model's own, changed by the search options in `given`. */
  _searchOptions(given) {
    const options = this.#ownOptions();
    const changes = {};
    for (const name of this._optionNames) {
      if (given[name] === undefined) continue;
      if (!(name in options || SHORTCUTS.includes(name))) {
        throw new Error(`This export has no ${name} option. Export the model again.`);
      }
      changes[name] = checked(name, given[name], this.#table[name]);
    }
    if (changes.temperature < LOWEST_TEMPERATURE) {
      delete changes.temperature;
      changes.num_beams ??= 1;
      changes.do_sample = 0;
    }
    if (SAMPLING.some((name) => name in changes)) changes.do_sample ??= 1;

    for (const name of Object.keys(options)) options[name] = changes[name] ?? options[name];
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
   * Runs the graph's own search. Gives its `outputs`, its `tokens` up to the end token and without
   * padding, and its `length` with the end token, or null if it has none.
   */
  async _search(row, options, feeds, signal) {
    const scalars = Object.entries(options).map(([name, value]) => [
      name,
      tensor(this._defaults[name].type, [value], []),
    ]);
    const outputs = await this._run(row, { ...Object.fromEntries(scalars), ...feeds }, signal);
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

  /** A graph that holds its search has them as the defaults of its scalar inputs. */
  #ownOptions() {
    const { step_file: stepFile, search_options: stored } = this.manifest;
    if (stepFile) {
      const usual = Object.entries(this.#table).map(([name, option]) => [name, option.default]);
      return { ...Object.fromEntries(usual), ...stored };
    }
    const scalars = Object.entries(this._defaults).filter(([, { dims }]) => !dims.length);
    return Object.fromEntries(scalars.map(([name, { data }]) => [name, Number(data[0])]));
  }
}

function checked(name, given, { type, low, high }) {
  const value = type === "bool" && typeof given === "boolean" ? Number(given) : given;
  const isOfType = type === "float" ? Number.isFinite : Number.isInteger;
  if (isOfType(value) && low <= value && value <= high) return value;
  if (type === "bool") throw new Error(`${name} must be true or false.`);
  throw new Error(
    `${name} must be ${type === "int" ? "an integer" : "a number"} from ${low} to ${high}.`,
  );
}
