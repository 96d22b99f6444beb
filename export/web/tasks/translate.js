// Translation: from one text to another.

import { checkOptions, checkText } from "../checks.js";
import { isBlank } from "../text/patterns.js";
import { SEARCH_OPTIONS, SearchModel } from "./searching.js";

export class Translator extends SearchModel {
  static task = "translate";

  async translate(text, given = {}) {
    checkOptions(given, [...Object.keys(SEARCH_OPTIONS), "source_language", "target_language"]);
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
    if (isBlank(text)) return "";
    const ids = this._encode(text, "The text", this.manifest.prefix);
    if (sourceId !== null) ids[0] = sourceId;
    const { tokens } = await this._search(ids, options, {}, given.signal);
    return this.tokenizer.decode(tokens);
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
