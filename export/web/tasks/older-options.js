// The search options of files up to format 3, whose manifests have no `option_table`. Most of
// their graphs take any value without a word. This describes those files, and so never changes.

const integer = (low, high) => ({ type: "int", low, high });
const number = (low, high) => ({ type: "float", low, high });
const flag = { type: "bool", low: 0, high: 1 };

export const OLDER_OPTIONS = {
  num_beams: integer(1, 1024),
  max_new_tokens: integer(1, 1_000_000),
  min_new_tokens: integer(0, 1_000_000),
  length_penalty: number(-10, 10),
  length_penalty_offset: number(0, 1000),
  do_sample: flag,
  temperature: number(0, 1000),
  top_k: integer(0, 1_000_000),
  top_p: number(0, 1),
  min_p: number(0, 1),
  seed: integer(0, 2 ** 31 - 1),
  repetition_penalty: number(0.01, 100),
  no_repeat_ngram_size: integer(0, 100),
  shortlist: flag,
  speculate: flag,
};
