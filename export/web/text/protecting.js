// Finding what a model's vocabulary lacks, as in `documents/protecting.py`.

import { wordSpans } from "./model-tokenizers.js";
import { strip } from "./patterns.js";
import { byteOf } from "./subwords.js";

const SPACE = /[\p{White_Space}\x1c-\x1f]/gu;
const CODE = /\bhttps?:\/\/\S*[A-Za-z0-9/]|`[^`]{1,200}`|\{[^{}]{0,200}\}|<\/?[A-Za-z][^<>]{0,200}>/g;
const LINE_BREAK = /((?<!\s)[^\S\r\n]*[\r\n][\s>]*)/;

export class Protector {
  #tokenizer;
  #lacks = new Map([..." \n\0"].map((character) => [character, false]));

  constructor(tokenizer) {
    this.#tokenizer = tokenizer;
  }

  canSpell(text) {
    return !Array.from(text).some((character) => this.#isLacking(character));
  }

  /** Whether a text has what the vocabulary lacks. A typed special token is in it. */
  wouldLose(text) {
    return !this.canSpell(this.#asRead(text));
  }

  /** The text with a name for each span that the vocabulary lacks, and those `spans` by name. */
  withStandIns(given) {
    const text = given.normalize("NFC");
    const [names, free] = [new Map(), freeNames(text)];
    let [result, done] = ["", 0];
    for (const [start, end] of this.#unspelled(this.#asRead(text))) {
      const span = text.slice(start, end);
      if (!names.has(span)) names.set(span, free.next().value);
      result += text.slice(done, start) + names.get(span) + (/\d/.test(text[end] ?? "") ? " " : "");
      done = end;
    }
    const spans = new Map([...names].map(([span, name]) => [name, span]));
    return { text: result + text.slice(done), spans };
  }

  /**
   * A sentence's units, each with its `kind`, its `source`, and the `text` that the model reads.
   * The kinds are "text", "break", and the spans "kept" and "symbol".
   */
  units(sentence) {
    let units = sentence.split(LINE_BREAK).flatMap((part, index) => {
      if (index % 2) return [{ kind: "break", source: part, text: " " }];
      return Array.from(part, (source) => ({ kind: "text", source, text: source.replace(SPACE, " ") }));
    });
    const code = (text) => Array.from(text.matchAll(CODE), (x) => [x.index, x.index + x[0].length, "kept"]);
    for (const find of [code, (text) => this.#unspelled(text)]) units = joined(units, find);
    return units;
  }

  #asRead(given) {
    let text = given.normalize("NFC").replace(/[\p{White_Space}\p{Cc}\ufeff]/gu, " ");
    for (const token of this.#tokenizer.specialTokens) {
      text = text.replaceAll(token, " ".repeat(token.length));
    }
    return text;
  }

  /** The whole word around a letter that the vocabulary lacks, and any other such symbol. */
  *#unspelled(text) {
    for (const { 0: run, index } of text.matchAll(/[^ \n\0]+/g)) {
      if (this.canSpell(run)) continue;
      const isKept = Array.from(run).flatMap((x) => Array(x.length).fill(this.#isLacking(x)));
      for (const [start, end] of wordSpans(run)) {
        const letters = run.slice(start, end).replace(/\P{L}/gu, "");
        if (!this.canSpell(letters)) isKept.fill(true, start, end);
      }
      // Such as those inside an emoji.
      for (const { 1: before, 0: joiner, index: at } of run.matchAll(/(?<=(.))[\p{Cf}\p{Mn}\p{Me}\p{Sk}]/gsu)) {
        isKept.fill(isKept[at] || isKept[at - 1], at - before.length, at + joiner.length);
      }
      for (const { 0: flags, index: at } of isKept.map(Number).join("").matchAll(/1+/g)) {
        const isWord = /[\p{L}\p{N}]/u.test(run.slice(at, at + flags.length));
        yield [index + at, index + at + flags.length, isWord ? "kept" : "symbol"];
      }
    }
  }

  #isLacking(character) {
    if (!this.#lacks.has(character)) this.#lacks.set(character, !this.#isKnown(character));
    return this.#lacks.get(character);
  }

  /** A sign is copied, so the targets need it too. A letter may be of another script. */
  #isKnown(character) {
    const tokenizer = this.#tokenizer;
    if (/\p{L}/u.test(character)) return spells(tokenizer, character) || tokenizer.isCrowded;
    return spells(tokenizer, character) && spells(tokenizer.forTargets(), character);
  }
}

/** The stand-ins that a text does not hold itself. */
export function* freeNames(text) {
  for (let number = 1; ; number += 1) if (!text.includes(`X${number}`)) yield `X${number}`;
}

/** A character that is spelled in bytes is one that the model has hardly seen. */
function spells(tokenizer, character) {
  const ids = tokenizer.encode(character);
  if (ids.some((id) => id === tokenizer.unknownId || byteOf(tokenizer.piece(id)) != null)) return false;
  if (/[\p{P}\p{M}\xad]/u.test(character)) return true;
  const same = character.normalize("NFC");
  return [same, same.toLowerCase()].includes(strip(tokenizer.decode(ids)));
}

/** With one unit for each span that `find` gives for their text. */
function joined(units, find) {
  const read = units.map(({ kind, text }) => (kind === "text" ? text : kind === "break" ? "\n" : "\0"));
  const owners = [...read.flatMap((text, index) => Array(text.length).fill(index)), units.length];
  const parts = [];
  let done = 0;
  for (const [start, end, kind] of find(read.join(""))) {
    const source = units.slice(owners[start], owners[end]).map((unit) => unit.source).join("");
    parts.push(units.slice(done, owners[start]), { kind, source, text: "" });
    done = owners[end];
  }
  return [...parts, units.slice(done)].flat();
}
