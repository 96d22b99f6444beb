// Generation: continuing a text, and chat.

import { checkFlag, checkOptions, checkText, InputError } from "../checks.js";
import { MAX_CHARACTERS_PER_TOKEN } from "../model.js";
import { ChatFormat } from "../text/chat.js";
import { isBlank } from "../text/patterns.js";
import { beforeStop, checkedStops, SettledText } from "../text/settled-text.js";
import { HostCache, PassedCache } from "./caches.js";
import { SEARCH_OPTIONS, SearchModel } from "./searching.js";

const [USUAL_NEW_TOKENS, USUAL_REPLY_TOKENS] = [100, 512];

// A stream asks for 1, 2, 4, ... tokens at a time, up to this many. Without a cache, each search
// reads the whole text again.
const [MAX_STEP, MAX_STEP_WITH_CACHE] = [8, 3];

export class LanguageModel extends SearchModel {
  static task = "generate";

  #chatFormat;
  #keptCache = null; // The last call's, so that a chat reads only its new turn.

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
    if (given?.stream) return this.#stream(prepare, decode, given);
    return this.#whole(prepare, decode, given);
  }

  async #whole(prepare, decode, given) {
    const { prompt, options, stops } = this.#request(prepare, given);
    if (!prompt.length) {
      given.onFinish?.("stop");
      return "";
    }
    const cache = options.num_beams === 1 ? this.#takeHostCache() : null;
    try {
      const tokens = await this.#continue(prompt, options, cache, given.signal);
      const whole = decode(tokens);
      const text = beforeStop(whole, stops);
      given.onFinish?.(finishReason(tokens, options, text !== whole));
      return text;
    } finally {
      if (cache) this.#keptCache = cache;
    }
  }

  /** The noise and the rules depend only on the text so far, so the steps are one long search. */
  async *#stream(prepare, decode, given) {
    const { prompt, options, stops } = this.#request(prepare, given);
    if (options.num_beams > 1) throw new Error("A stream needs num_beams to be 1.");
    const text = new SettledText(this.tokenizer, decode, stops);
    const cache = this.#takeHostCache() ?? (this._defaults.cache ? new PassedCache() : null);
    const most = cache ? MAX_STEP_WITH_CACHE : MAX_STEP;
    const written = [];
    try {
      let isLast = !prompt.length;
      while (!isLast && !text.hasStopped) {
        const count = Math.min(written.length + 1, most, options.max_new_tokens - written.length);
        const least = Math.max(options.min_new_tokens - written.length, 0);
        const step = { ...options, max_new_tokens: count, min_new_tokens: least };
        const found = await this.#continue([...prompt, ...written], step, cache, given.signal);
        written.push(...found);
        isLast = found.length < count || written.length >= options.max_new_tokens;
        const piece = text.more(written, isLast);
        if (piece) yield piece;
      }
      given.onFinish?.(finishReason(written, options, text.hasStopped));
    } finally {
      if (cache instanceof HostCache) this.#keptCache = cache;
    }
  }

  #request(prepare, given) {
    checkOptions(given, [...Object.keys(SEARCH_OPTIONS), "stop", "stream", "truncate", "onFinish"]);
    checkFlag(given.stream, "stream");
    const options = this._searchOptions(given);
    if (options.do_sample && options.seed < 0) options.seed = Math.floor(Math.random() * 2 ** 31);
    const stops = checkedStops(given.stop);
    // The graph reads no padding, and a prompt of nothing but its frame is blank.
    const { padId, frame } = this.tokenizer;
    const ids = prepare(options).filter((id) => id !== padId);
    const isEmpty = ids.every((id) => frame.opening.includes(id) || frame.closing.includes(id));
    return { prompt: isEmpty ? [] : ids, options, stops };
  }

  /** The new tokens of one search. */
  async #continue(prompt, options, cache, signal) {
    const feeds = cache?.feeds(prompt, options) ?? {};
    const needless = this._defaults.with_cache && !feeds.known ? { with_cache: 0 } : {};
    const ids = [...prompt, ...this.tokenizer.frame.closing];
    const { outputs, tokens } = await this._search(ids, { ...options, ...needless }, feeds, signal);
    cache?.store(prompt, tokens, feeds, outputs);
    return tokens.slice(0, options.max_new_tokens);
  }

  /** No two calls share it. */
  #takeHostCache() {
    if (!this.manifest.host_cache) return null;
    const cache = this.#keptCache ?? new HostCache(this.manifest);
    this.#keptCache = null;
    return cache;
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

/** `hasStopped` says whether a stop string has come. */
function finishReason(tokens, options, hasStopped) {
  return tokens.length >= options.max_new_tokens && !hasStopped ? "length" : "stop";
}
