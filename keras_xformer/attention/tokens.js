// How tokens are named and laid out.

import { element } from "./dom.js";

const INVISIBLE = /^[\s\p{Cc}\p{Cf}\p{Default_Ignorable_Code_Point}]*$/u;
const RIGHT_TO_LEFT = /[\p{sc=Arabic}\p{sc=Hebrew}\p{sc=Syriac}\p{sc=Thaana}\p{sc=Nko}\p{sc=Adlam}]/u;

const SIGNS = [
  [/^ +$/, "␣", "A token that is only a space."],
  [/\\n/, "\\n", "A line break."],
  [/\\t/, "\\t", "A tab."],
];

/** What stands for a token on the page. It is never blank. */
export function label(token) {
  if (!INVISIBLE.test(token)) return token.trim();
  const sign = x => x === " " ? "␣" : `U+${x.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  return [...token].map(sign).join("") || "∅";
}

export function named(token) {
  const name = element("bdi", {}, label(token));
  if (/^ +$/.test(token)) {
    name.role = "img";
    name.ariaLabel = token.length === 1 ? "space" : `${token.length} spaces`;
  }
  return name;
}

/** Each name among the tokens that is not plain text, with what it means. */
export function explained(tokens, specials) {
  const meanings = new Map();
  for (const token of new Set(tokens)) {
    if (specials.has(token)) meanings.set(label(token), specials.get(token));
    for (const [pattern, sign, meaning] of SIGNS) if (pattern.test(token)) meanings.set(sign, meaning);
    if (INVISIBLE.test(token) && /[^ ]/.test(token)) meanings.set("U+…", "An invisible character, by its number.");
  }
  return meanings;
}

function direction(token) {
  if (/\p{Nd}/u.test(token)) return "ltr";
  if (RIGHT_TO_LEFT.test(token)) return "rtl";
  return /\p{L}/u.test(token) ? "ltr" : null;
}

/** Lay out tokens in reading order. A box has no direction of its own, so marks around it give it one. */
export function fill(container, tokens, box) {
  const directions = tokens.map(direction), letters = tokens.join("").match(/\p{L}/gu) ?? [];
  const content = new DocumentFragment();
  tokens.forEach((token, i) => {
    const item = box(token), mark = {ltr: "\u200e", rtl: "\u200f"}[directions[i]];
    item.classList.toggle("word", token.startsWith(" "));
    if (mark) item.dir = directions[i];  // So that the gap before a word is on the side where it begins.
    content.append(...(mark ? [mark, item, mark] : [item]));
  });
  container.dir = letters.filter(x => RIGHT_TO_LEFT.test(x)).length > letters.length / 2 ? "rtl" : "ltr";
  container.replaceChildren(content);
}

/** Scroll a list to one of its tokens, without moving the page. */
export function reveal(container, item) {
  const top = item.offsetTop - container.scrollTop;
  if (top < 0 || top + item.offsetHeight > container.clientHeight) {
    container.scrollTop = item.offsetTop - (container.clientHeight - item.offsetHeight) / 2;
  }
}

/** The token that is nearest to the one at `index`, in the line below it (1) or above it (-1). */
function inNextLine(items, index, step) {
  const middle = i => items[i].offsetLeft + items[i].offsetWidth / 2;
  let i = index;
  while (items[i]?.offsetTop === items[index].offsetTop) i += step;
  if (!items[i]) return index;
  let best = i;
  for (const top = items[i].offsetTop; items[i]?.offsetTop === top; i += step) {
    if (Math.abs(middle(i) - middle(index)) < Math.abs(middle(best) - middle(index))) best = i;
  }
  return best;
}

/** Where a key leads from the token at `index`, if it leads anywhere. */
export function afterKey(container, index, key, pageLength) {
  const right = container.dir === "rtl" ? -1 : 1;
  switch (key) {
    case "ArrowRight": return index + right;
    case "ArrowLeft": return index - right;
    case "ArrowDown": return inNextLine(container.children, index, 1);
    case "ArrowUp": return inNextLine(container.children, index, -1);
    case "PageDown": return index + pageLength;
    case "PageUp": return index - pageLength;
    case "Home": return 0;
    case "End": return Infinity;
  }
}
