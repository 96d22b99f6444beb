// Translation alone, for a program that needs no other task.

import { SEARCH_OPTIONS } from "./tasks/searching.js";

export { Translator } from "./tasks/translate.js";

const FLAGGED = "num_beams max_new_tokens length_penalty repetition_penalty no_repeat_ngram_size";

/** The search options that translate.mjs has flags for, and the least and the most of each. */
export const OPTIONS = Object.fromEntries(FLAGGED.split(" ").map((x) => [x, SEARCH_OPTIONS[x]]));
