// Translation: from one text to another.

import { checkFlag, checkOptions, checkText, InputError } from "../checks.js";
import { MAX_CHARACTERS_PER_TOKEN } from "../text-model.js";
import { isBlank, strip } from "../text/patterns.js";
import { oneLine, translateUnits } from "../text/phrases.js";
import { Protector } from "../text/protecting.js";
import { isFarShorter, splitSentences } from "../text/sentences.js";
import { SearchModel } from "./searching.js";

const OWN_OPTIONS = ["by_sentence", "source_language", "target_language", "onFinish"];
const MAX_TEXT_CHARACTERS = 1_000_000; // Of a text that is split into sentences.
const USUAL_SPARE_TOKENS = 50;

// What tells a checkpoint to translate: T5's prefix, MADLAD's, and that of a multilingual Marian.
const INSTRUCTION =
  /^(?:translate[ a-z]{0,40} (?:to|into) [ a-z]{1,30}:\s*|<2[\w-]{2,12}>\s*|>>\w{2,12}<<\s*)/i;
const UNSPACED_END = /[\u3000-\u9fff\uff00-\uffef][”’]?$/;
const MISSING_CAPITAL = /(?<!\p{Ll})\ufffd(?=\p{L})/u;

export class Translator extends SearchModel {
  static task = "translate";
  #protector = new Protector(this.tokenizer);

  async translate(text, given = {}) {
    checkOptions(given, [...this._optionNames, ...OWN_OPTIONS]);
    checkFlag(given.by_sentence, "by_sentence");
    const options = this._searchOptions(given);
    const source = given.source_language ?? this.manifest.source_language;
    const target = given.target_language ?? this.manifest.target_language;
    const sourceId = source == null ? null : this.#languageId(source);
    if (target != null) {
      options.target_language_id = this.#languageId(target);
    } else if (Object.keys(this.tokenizer.languages).length) {
      throw new Error("Say which language to translate into, with target_language.");
    }
    if (source == null && target != null) {
      throw new Error("Say which language the text is in, with source_language.");
    }

    checkText(text, "The text");
    const { instruction, bySentence, signs } = this.#manner(text, given.by_sentence);
    let isCut = false;
    const search = async (sentence) => {
      if (isBlank(sentence)) return "";
      const subject = instruction + sentence === text ? "The text" : "A sentence of the text";
      const ids = this._encode(instruction + sentence, subject, this.manifest.prefix);
      if (sourceId !== null) ids[0] = sourceId;
      const { tokens, length } = await this._search(ids, options, {}, given.signal);
      isCut ||= this.#isCut(ids, length, options);
      return this.#withCapitals(ids, tokens, options, given.signal);
    };

    const body = text.slice(instruction.length);
    if (bySentence && body.length > MAX_TEXT_CHARACTERS) {
      throw new InputError(`The text has over ${MAX_TEXT_CHARACTERS} characters. Split it.`);
    }
    const pieces = bySentence ? splitSentences(body) : ["", body, ""];
    let result = pieces[0];
    for (let index = 1; index < pieces.length; index += 2) {
      let sentence = await this.#sentence(pieces[index], bySentence, signs, search);
      // Among other sentences, nobody would notice that the model wrote nothing for this one.
      if (pieces.length > 3 && isBlank(sentence)) sentence = await this.#keeping(pieces[index], search);
      const needsSpace = index + 2 < pieces.length && !UNSPACED_END.test(sentence);
      result += sentence + (pieces[index + 1] || (needsSpace ? " " : ""));
    }
    if (bySentence === null && isFarShorter(body, result)) {
      throw new InputError(
        "The text has several sentences, but came back far shorter. Give by_sentence as true for " +
          "a model that takes one sentence at a time, and else as false.",
      );
    }
    if (given.onFinish) given.onFinish(isCut ? "length" : "stop");
    else if (isCut) console.warn("The translation was cut at the limit that max_new_tokens sets.");
    return result;
  }

  /** How a text is read, as `manner_of` in `tasks/translating.py` says. */
  #manner(text, chosen) {
    const { tokenizer_settings: checkpoint, prefix = "", learned = {} } = this.manifest;
    let [instruction, translates] = ["", true];
    let bySentence = chosen ?? this.manifest.by_sentence ?? null;
    if (checkpoint) {
      const [typed = ""] = text.match(INSTRUCTION) ?? [];
      if (!isBlank(text.slice(typed.length))) instruction = typed;
      const { target_definition: apart, pad_id: padId, start_id: startId, languages } = checkpoint;
      const isMarian = apart || (padId !== 0 && padId === startId);
      translates = Boolean(instruction || INSTRUCTION.test(prefix) || isMarian || languages);
      bySentence ??= translates;
    }
    const otherwise = checkpoint ? "restored" : "read";
    const signs = bySentence || (learned.writes_in_full ?? translates) ? "kept" : otherwise;
    return { instruction, bySentence, signs };
  }

  /** Its translation, with what the vocabulary lacks. */
  async #sentence(source, bySentence, signs, search) {
    const protector = this.#protector;
    const isTooLong = source.length > this._maxInputLength * MAX_CHARACTERS_PER_TOKEN;
    if (isBlank(source) || isTooLong || signs === "read") return search(source);
    const hasLines = bySentence && /[\r\n]/.test(strip(source));
    if (!hasLines && !protector.wouldLose(source)) return search(source);
    if (signs === "restored") {
      const { text, spans } = protector.withStandIns(source);
      return (await search(text)).replace(/X\d+/g, (name) => spans.get(name) ?? name);
    }
    return this.#keeping(source, search);
  }

  /** As in a document: in parts, if the model loses a stand-in or writes nothing. */
  #keeping(source, search) {
    const protector = this.#protector;
    const translate = async (text) => {
      const translation = await search(text);
      const normal = oneLine(this.tokenizer.decode(this.tokenizer.encode(text)));
      return [text, normal].includes(oneLine(translation)) ? null : translation;
    };
    return translateUnits(protector.units(strip(source).normalize("NFC")), translate, protector);
  }

  /** `length` counts the end token, and is null if there is none. */
  #isCut(source, length, { max_new_tokens: most, min_new_tokens: least }) {
    const { forces_end: forcesEnd, tokenizer_settings: checkpoint, learned } = this.manifest;
    if (length === null || !(forcesEnd ?? checkpoint)) return length === null;
    const { opening, closing } = this.tokenizer.frame;
    const words = source.length - opening.length - closing.length;
    const usual = Math.max(2 * words + (learned?.spare_tokens ?? USUAL_SPARE_TOKENS), least + 1);
    return length >= Math.min(most || usual, this.manifest.max_length);
  }

  /** The text of `tokens`, with the capitals that the vocabulary lacks. See `tasks/capitals.py`. */
  async #withCapitals(source, tokens, { target_language_id: languageId }, signal) {
    const { tokenizer } = this;
    const text = tokenizer.spell(tokens);
    if (!this.manifest.finds_capitals || !MISSING_CAPITAL.test(text)) return text;
    const places = tokens.flatMap((id, index) => (id === tokenizer.unknownId ? [index] : []));
    const part = [...tokens.slice(0, places.at(-1) + 1), tokenizer.endIds[0]];
    const fits = 2 * Math.max(source.length, part.length) <= this.manifest.max_length;
    if (!fits || places.length !== text.split("\ufffd").length - 1) return text;
    const options = {
      ...this._searchOptions({ num_beams: 1, do_sample: 0, max_new_tokens: part.length }),
      ...(languageId && { target_language_id: languageId }),
      score_input: source.length,
    };
    const { tokens: found } = await this._search([...source, ...part], options, {}, signal);
    return text.replace(/\ufffd/g, (mark, at) => {
      const letter = tokenizer.spell([found[places.shift()]]);
      const suits = !/\p{Ll}/u.test(text[at - 1] ?? "") && /\p{L}/u.test(text[at + 1] ?? "");
      return suits ? letter.toUpperCase() : mark;
    });
  }

  #languageId(code) {
    const { languages } = this.tokenizer;
    if (Object.hasOwn(languages, code)) return languages[code];
    const codes = Object.keys(languages);
    if (!codes.length) {
      throw new Error("This model has no language codes. Its prefix may name a language.");
    }
    const start = String(code).toLowerCase().slice(0, 2);
    const alike = codes.filter((other) => other.toLowerCase().startsWith(start));
    const examples = (alike.length ? alike : codes).slice(0, 5).join(", ");
    throw new Error(
      `"${code}" is not one of the model's ${codes.length} language codes, which are like ${examples}.`,
    );
  }
}
