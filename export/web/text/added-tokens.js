// The `added_tokens` of a tokenizer.json, such as `[SEP]`, which are found before any word is.

import { anyOf } from "./patterns.js";

const SPACE = /\p{White_Space}/u;
const WORD_START = /^[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]/u;
const WORD_END = /[\p{Alphabetic}\p{M}\p{Nd}\p{Pc}\p{Join_Control}]$/u;

/**
 * The function that cuts an `Aligned` into `{part, added}`, where `added` is undefined for text.
 * `tokens` maps what is looked for to each token's entry.
 */
export function addedTokenSplitter(tokens) {
  const pattern = new RegExp(anyOf([...tokens.keys()].filter(Boolean)), "gu");
  return function* (aligned) {
    const { text } = aligned;
    let done = 0;
    for (const { 0: match, index } of text.matchAll(pattern)) {
      const added = tokens.get(match);
      let [from, to] = [index, index + match.length];
      if (added.single_word && touchesWord(text, from, to)) continue;
      while (added.lstrip && from > done && SPACE.test(text[from - 1])) from -= 1;
      while (added.rstrip && to < text.length && SPACE.test(text[to])) to += 1;
      if (done < from) yield { part: aligned.slice(done, from) };
      yield { part: aligned.slice(from, to), added };
      done = to;
    }
    if (done < text.length) yield { part: aligned.slice(done) };
  };
}

function touchesWord(text, from, to) {
  const [before, after] = [text.slice(Math.max(from - 2, 0), from), text.slice(to, to + 2)];
  return WORD_END.test(before) || WORD_START.test(after);
}
