// The `normalizer` of a tokenizer.json, as a function from one `Aligned` to another.

import { charsmapNormalizer } from "./charsmap.js";
import { compile } from "./patterns.js";

const CONTROL = /(?![\t\n\r])[\p{Cc}\p{Cf}\p{Co}\ufffd]/u;
const SPACE = /\p{White_Space}/u;
const CHINESE =
  /[\u3400-\u4dbf\u4e00-\u9fff\uf900-\ufaff\u{20000}-\u{2a6df}\u{2a700}-\u{2b81f}\u{2b920}-\u{2ceaf}\u{2f800}-\u{2fa1f}]/u;

const NORMALIZERS = {
  Sequence: ({ normalizers }) => inTurn(normalizers.map(normalizerOf)),
  NFC: () => unicodeForm("NFC"),
  NFD: () => unicodeForm("NFD"),
  NFKC: () => unicodeForm("NFKC"),
  NFKD: () => unicodeForm("NFKD"),
  Lowercase: () => lowercase,
  StripAccents: () => removing(/\p{M}/gu),
  Precompiled: (step) => charsmapNormalizer(step.precompiled_charsmap),
  Prepend: (step) => (aligned) => aligned.prepend(step.prepend),
  Replace(step) {
    const pattern = compile(step.pattern);
    return (aligned) => aligned.replace(pattern, step.content);
  },
  Strip: (step) =>
    inTurn([
      step.strip_left && removing(/^\p{White_Space}+/gu),
      step.strip_right && removing(/(?<!\p{White_Space})\p{White_Space}+$/gu),
    ]),
  BertNormalizer: (step) =>
    inTurn([
      step.clean_text && ((aligned) => aligned.map(cleaned)),
      step.handle_chinese_chars && ((aligned) => aligned.map(apartIfChinese)),
      (step.strip_accents ?? step.lowercase) && inTurn([unicodeForm("NFD"), removing(/\p{Mn}/gu)]),
      step.lowercase && lowercase,
    ]),
};

export function normalizerOf(step) {
  if (!step) return (aligned) => aligned;
  if (!Object.hasOwn(NORMALIZERS, step.type)) {
    throw new Error(`The tokenizer's ${step.type} normalizer is not supported in JavaScript.`);
  }
  return NORMALIZERS[step.type](step);
}

function inTurn(steps) {
  return (aligned) => steps.filter(Boolean).reduce((text, step) => step(text), aligned);
}

function removing(pattern) {
  return (aligned) => aligned.replace(pattern, "");
}

/** A character at a time, as in Python, so that no sigma becomes a final one. */
function lowercase(aligned) {
  return aligned.map((character) => character.toLowerCase());
}

function cleaned(character) {
  if (CONTROL.test(character)) return "";
  return SPACE.test(character) ? " " : character;
}

function apartIfChinese(character) {
  return CHINESE.test(character) ? ` ${character} ` : character;
}

function unicodeForm(form) {
  return (aligned) => {
    if (aligned.text.normalize(form) === aligned.text) return aligned;
    return aligned.rewrite(clustersOf(aligned.text, form).flatMap((x) => normalized(x, form)));
  };
}

/** Parts that can be normalized apart: a character with its marks, or a syllable's jamo. */
function clustersOf(text, form) {
  const clusters = [];
  for (const [next] of text.matchAll(/[^]\p{M}*/gu)) {
    const last = clusters.at(-1) ?? "";
    if ((last + next).normalize(form) === last.normalize(form) + next.normalize(form)) {
      clusters.push(next);
    } else {
      clusters[clusters.length - 1] += next;
    }
  }
  return clusters;
}

/** What each of a cluster's characters becomes. Of those that merge, the first gets the result. */
function normalized(cluster, form) {
  const whole = cluster.normalize(form);
  const each = Array.from(cluster, (character) => character.normalize(form));
  if (each.join("") === whole) return each;
  const rest = Array.from(whole);
  for (let index = each.length - 1; index > 0; index--) {
    each[index] = rest.length > 1 ? rest.pop() : "";
  }
  each[0] = rest.join("");
  return each;
}
