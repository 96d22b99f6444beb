// Generation: continuing a text, and chat.

import { checkFlag, checkOptions, checkText, InputError } from "../checks.js";
import { GraphSearch } from "../generation/graph-search.js";
import { HostSearch } from "../generation/loop.js";
import { MAX_CHARACTERS_PER_TOKEN } from "../model.js";
import { ChatFormat } from "../text/chat.js";
import { isBlank } from "../text/patterns.js";
import { checkedStops, SettledText } from "../text/settled-text.js";
import { SearchModel } from "./searching.js";

const [USUAL_NEW_TOKENS, USUAL_REPLY_TOKENS] = [100, 512];

export class LanguageModel extends SearchModel {
  static task = "generate";

  #chatFormat;
  #search = this.manifest.step_file
    ? new HostSearch(this._stepSession(), this.manifest, this.tokenizer.endIds)
    : new GraphSearch(this);

  get chats() {
    return Boolean(this.tokenizer.chatTemplate);
  }

  generate(prompt, given = {}) {
    const prepare = (options) => {
      checkText(prompt, "The prompt");
      checkFlag(given.truncate, "truncate");
      options.max_new_tokens ||= Math.max(USUAL_NEW_TOKENS, options.min_new_tokens + 1);
      if (isBlank(prompt)) return [];
      const { opening, closing } = this.tokenizer.frame;
      if (given.truncate) {
        const { max_length: context } = this.manifest;
        const ids = this._encodeCut(prompt, context + closing.length, true);
        return ids.slice(0, ids.length - closing.length);
      }
      this._checkCharacters(prompt, "The prompt");
      return this._fitting([...opening, ...this.tokenizer.encodeUnframed(prompt)], "The prompt");
    };
    return this.#write(prepare, (ids) => this.tokenizer.continuation(ids), given);
  }

  chat(messages, given = {}) {
    const prepare = (options) => {
      if (given.truncate) throw new Error("A conversation is never cut, so truncate is no option.");
      const ids = this.#encodeConversation(messages);
      options.max_new_tokens = this.#replyLimit(ids, options);
      options.min_new_tokens = Math.min(options.min_new_tokens, options.max_new_tokens);
      return ids;
    };
    return this.#write(prepare, (ids) => this.tokenizer.decode(ids), given);
  }

  /** `prepare` gives the prompt's ids, and settles the options that depend on them. */
  #write(prepare, decode, given) {
    const pieces = this.#pieces(prepare, decode, given);
    return given?.stream ? pieces : joined(pieces);
  }

  async *#pieces(prepare, decode, given) {
    const { prompt, options, stops } = this.#request(prepare, given);
    if (given.stream && options.num_beams > 1) throw new Error("A stream needs num_beams to be 1.");
    const text = new SettledText(this.tokenizer, decode, stops);
    const steps = prompt.length
      ? this.#search.tokens(prompt, options, given.signal, given.stream)
      : [];
    let count = 0;
    for await (const [written, isLast] of steps) {
      count = written.length;
      if (!(isLast || given.stream || stops.length)) continue;
      const piece = text.more(written, isLast);
      if (piece) yield piece;
      if (text.hasStopped) break;
    }
    given.onFinish?.(count >= options.max_new_tokens && !text.hasStopped ? "length" : "stop");
  }

  #request(prepare, given) {
    checkOptions(given, [...this._optionNames, "stop", "stream", "truncate", "onFinish"]);
    checkFlag(given.stream, "stream");
    const options = this._searchOptions(given);
    if (options.do_sample && options.seed < 0) options.seed = Math.floor(Math.random() * 2 ** 31);
    const stops = checkedStops(given.stop);
    // A prompt's padding is not read, and a prompt of nothing but its frame is blank.
    const { padId, frame } = this.tokenizer;
    const ids = prepare(options).filter((id) => id !== padId);
    const isEmpty = ids.every((id) => frame.opening.includes(id) || frame.closing.includes(id));
    return { prompt: isEmpty ? [] : ids, options, stops };
  }

  #encodeConversation(messages) {
    this.#chatFormat ??= new ChatFormat(this.tokenizer);
    const prompt = this.#chatFormat.prompt(messages);
    if (prompt.length > this.manifest.max_length * MAX_CHARACTERS_PER_TOKEN) {
      throw new InputError(
        `The conversation has ${prompt.length} characters, which is far more than the model ` +
          "reads at most. Shorten it.",
      );
    }
    return this.#chatFormat.encode(prompt);
  }

  /** The `max_new_tokens` for which the context has room. */
  #replyLimit(prompt, options) {
    const context = this.manifest.max_length;
    const wanted =
      options.max_new_tokens || Math.max(USUAL_REPLY_TOKENS, options.min_new_tokens + 1);
    const needed = Math.min(wanted, USUAL_REPLY_TOKENS, Math.max(Math.floor(context / 4), 1));
    const room = context - prompt.length;
    if (room < needed) {
      throw new InputError(
        `The conversation has ${prompt.length} tokens, but the model reads at most ${context}, ` +
          `and ${needed} are kept for its reply. Shorten it.`,
      );
    }
    return Math.min(wanted, room);
  }
}

async function joined(pieces) {
  let text = "";
  for await (const piece of pieces) text += piece;
  return text;
}
