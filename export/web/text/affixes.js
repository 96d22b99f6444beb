// Where an entity begins and ends inside a word, as in "서울에서" ("in Seoul"), by a tagger's rules.

const MAX_CONTEXT = 32; // The most characters that a rule looks at.
const WORD_EDGE = " "; // Stands beyond the far end of a word, so that a rule can be for a whole word.

/** The span of an entity whose first and last words have these spans. */
export function trimmed(text, first, last, { prefixes = {}, suffixes = {} } = {}) {
  const beginning = (characters, count) => [...characters, WORD_EDGE].slice(0, count).join("");
  const ending = (characters, count) => [WORD_EDGE, ...characters].slice(-count).join("");
  const start = first[0] + cutOf(text.slice(...first), prefixes, beginning).length;
  const end = last[1] - cutOf(text.slice(...last), suffixes, ending).length;
  return start < end ? [start, end] : [first[0], last[1]];
}

/** What the rule with the longest key cuts off. Rules count code points. No word loses all. */
function cutOf(word, rules, side) {
  const characters = Array.from(word);
  for (let length = Math.min(characters.length + 1, MAX_CONTEXT); length > 0; length--) {
    const key = side(characters, length);
    if (Object.hasOwn(rules, key)) {
      const count = rules[key];
      return count && count < characters.length ? side(characters, count) : "";
    }
  }
  return "";
}
