// Regular expressions and white space, as Python and its tokenizers have them.

import { SplitPreTokenizer } from "@huggingface/tokenizers";

// What our own tokenizers read as a space.
export const SPACES = String.raw`\0-\x20\x7f-\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u2581\u3000\ufeff`;

const BLANK = new RegExp(`^[${SPACES}]*$`, "u");
const NOT_PYTHONS_SPACE = /[^\p{White_Space}\x1c-\x1f]/u;

export function isBlank(text) {
  return BLANK.test(text);
}

/** Python's `lstrip`. JavaScript's white space has U+FEFF, and lacks U+0085. */
export function stripStart(text) {
  const first = text.search(NOT_PYTHONS_SPACE);
  return first < 0 ? "" : text.slice(first);
}

/** Python's `strip`. */
export function strip(text) {
  let end = text.length;
  while (end && !NOT_PYTHONS_SPACE.test(text[end - 1])) end -= 1;
  return stripStart(text.slice(0, end));
}

/** A tokenizer.json's `{Regex}` or `{String}`. The library translates it from Oniguruma's syntax. */
export function compile(pattern) {
  return new SplitPreTokenizer({ pattern, invert: true }).pattern;
}

/** The source of a pattern that matches the longest of these texts that it can. */
export function anyOf(texts) {
  const longestFirst = [...texts].sort((a, b) => b.length - a.length);
  return longestFirst.map((text) => compile({ String: text }).source).join("|") || "(?!)";
}
