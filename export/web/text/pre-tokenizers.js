// The `pre_tokenizer` of a tokenizer.json, as a function from an `Aligned` to its words.

import { ByteLevelPreTokenizer } from "@huggingface/tokenizers";

import { compile } from "./patterns.js";

const SPACE = /\p{White_Space}/gu;
const PUNCTUATION = /[\p{P}!-/:-@[-`{-~]/gu;
const WORD_CHARACTERS = String.raw`\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}`;
const WORD_OR_SIGNS = new RegExp(`[${WORD_CHARACTERS}]+|[^${WORD_CHARACTERS}\\p{White_Space}]+`, "gu");

const PRE_TOKENIZERS = {
  Sequence: ({ pretokenizers }) => inTurn(pretokenizers.map(preTokenizerOf)),
  Split: (step) => splitting(compile(step.pattern), step.behavior, step.invert),
  WhitespaceSplit: () => splitting(SPACE, "Removed"),
  Whitespace: () => splitting(WORD_OR_SIGNS, "Removed", true),
  Punctuation: (step) => splitting(PUNCTUATION, step.behavior ?? "Isolated"),
  Digits: (step) => splitting(/\p{N}/gu, step.individual_digits ? "Isolated" : "Contiguous"),
  BertPreTokenizer: () => inTurn([splitting(SPACE, "Removed"), splitting(PUNCTUATION, "Isolated")]),
  Metaspace: metaspace,
  ByteLevel: byteLevel,
};

export function preTokenizerOf(step) {
  if (!step) return (aligned) => [aligned];
  if (!Object.hasOwn(PRE_TOKENIZERS, step.type)) {
    throw new Error(`The tokenizer's ${step.type} pre-tokenizer is not supported in JavaScript.`);
  }
  return PRE_TOKENIZERS[step.type](step);
}

function inTurn(steps) {
  return (aligned) => steps.reduce((words, step) => words.flatMap(step), [aligned]);
}

function splitting(pattern, behavior, invert = false) {
  return (aligned) => aligned.split(pattern, behavior, invert);
}

function metaspace({ replacement: mark, prepend_scheme: scheme = "always", split = true }) {
  const marks = compile({ String: mark });
  return (aligned) => {
    let marked = aligned.map((character) => (character === " " ? mark : character));
    const needsMark = scheme === "always" || (scheme === "first" && aligned.starts[0] === 0);
    if (needsMark && !marked.text.startsWith(mark)) marked = marked.prepend(mark);
    return split ? marked.split(marks, "MergedWithNext") : [marked];
  };
}

function byteLevel({ add_prefix_space: addsSpace, use_regex: splits = true }) {
  // The library has GPT-2's pattern, though with JavaScript's white space, and its alphabet.
  const { pattern, byte_encoder: letters } = new ByteLevelPreTokenizer({});
  const words = compile({ Regex: pattern.source });
  const encoder = new TextEncoder();
  const spell = (character) => Array.from(encoder.encode(character), (x) => letters[x]).join("");
  return (aligned) => {
    const spaced = addsSpace && !aligned.text.startsWith(" ") ? aligned.prepend(" ") : aligned;
    return (splits ? spaced.split(words, "Isolated") : [spaced]).map((word) => word.map(spell));
  };
}
