// Generation: continuing a text, and chat.

import { checkFlag, checkOptions, checkText, InputError } from "../checks.js";
import { GraphSearch } from "../generation/graph-search.js";
import { HostSearch } from "../generation/loop.js";
import { MAX_CHARACTERS_PER_TOKEN } from "../text-model.js";
import { ChatFormat } from "../text/chat.js";
import { isBlank } from "../text/patterns.js";
import { checkedStops, SettledText } from "../text/settled-text.js";
import { templateVariables, Thinking, thinkingSoFar } from "../text/thinking.js";
import { SearchModel } from "./searching.js";

const [USUAL_NEW_TOKENS, USUAL_REPLY_TOKENS, USUAL_TOKENS_WITH_THINKING] = [100, 512, 4096];
const OWN_OPTIONS = ["stop", "stream", "truncate", "onFinish"];
const CHAT_OPTIONS = ["reasoning_effort", "chat_template_kwargs", "onReasoning"];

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
      const decode = (ids) => this.tokenizer.continuation(ids);
      return { ids: this.#encodePrompt(prompt, given.truncate), decode };
    };
    return this.#write(prepare, given, OWN_OPTIONS);
  }

  chat(messages, given = {}) {
    const prepare = (options) => {
      if (given.truncate) throw new Error("A conversation is never cut, so truncate is no option.");
      this.#chatFormat ??= new ChatFormat(this.tokenizer);
      const prompt = this.#chatFormat.prompt(messages, templateVariables(given));
      const ids = this.#encodeConversation(prompt);
      const soFar = thinkingSoFar(this.tokenizer.chatTemplate, prompt, given);
      const usual = soFar === null ? USUAL_REPLY_TOKENS : USUAL_TOKENS_WITH_THINKING;
      options.max_new_tokens = this.#replyLimit(ids, options, usual);
      options.min_new_tokens = Math.min(options.min_new_tokens, options.max_new_tokens);
      if (soFar === null) return { ids, decode: (written) => this.tokenizer.decode(written) };
      const thinking = new Thinking(this.tokenizer, soFar);
      return { ids, thinking, decode: (written, isLast) => thinking.answer(written, isLast) };
    };
    return this.#write(prepare, given, [...OWN_OPTIONS, ...CHAT_OPTIONS]);
  }

  /**
   * `prepare` settles the options that depend on the prompt. It gives the prompt's `ids`, how to
   * `decode` what is written, and any `thinking`. `names` are the options beyond the search's.
   */
  #write(prepare, given, names) {
    const pieces = this.#pieces(prepare, given, names);
    return given?.stream ? pieces : joined(pieces);
  }

  async *#pieces(prepare, given, names) {
    const { prompt, decode, thinking, options, stops } = this.#request(prepare, given, names);
    if (given.stream && options.num_beams > 1) throw new Error("A stream needs num_beams to be 1.");
    const text = new SettledText(this.tokenizer, decode, stops);
    const steps = prompt.length
      ? this.#search.tokens(prompt, options, given.signal, given.stream)
      : [];
    let count = 0;
    for await (const [written, isLast] of steps) {
      count = written.length;
      if (!(isLast || given.stream || stops.length)) continue;
      const thought = thinking?.more(written, isLast);
      if (thought) given.onReasoning?.(thought);
      const piece = text.more(written, isLast);
      if (piece || thought) yield piece; // So a caller can leave the loop during the thinking too.
      if (text.hasStopped) break;
    }
    given.onFinish?.(count >= options.max_new_tokens && !text.hasStopped ? "length" : "stop");
  }

  #request(prepare, given, names) {
    checkOptions(given, [...this._optionNames, ...names]);
    checkFlag(given.stream, "stream");
    const options = this._searchOptions(given);
    if (options.do_sample && options.seed < 0) options.seed = Math.floor(Math.random() * 2 ** 31);
    const stops = checkedStops(given.stop);
    // A prompt's padding is not read, and a prompt of nothing but its frame is blank.
    const { padId, frame } = this.tokenizer;
    const { ids: all, decode, thinking } = prepare(options);
    const ids = all.filter((id) => id !== padId);
    const isEmpty = ids.every((id) => frame.opening.includes(id) || frame.closing.includes(id));
    return { prompt: isEmpty ? [] : ids, decode, thinking, options, stops };
  }

  #encodePrompt(prompt, truncate) {
    if (isBlank(prompt)) return [];
    const { opening, closing } = this.tokenizer.frame;
    if (truncate) {
      const ids = this._encodeCut(prompt, this.manifest.max_length + closing.length, true);
      return ids.slice(0, ids.length - closing.length);
    }
    this._checkCharacters(prompt, "The prompt");
    return this._fitting([...opening, ...this.tokenizer.encodeUnframed(prompt)], "The prompt");
  }

  #encodeConversation(prompt) {
    if (prompt.length > this.manifest.max_length * MAX_CHARACTERS_PER_TOKEN) {
      throw new InputError(
        `The conversation has ${prompt.length} characters, which is far more than the model ` +
          "reads at most. Shorten it.",
      );
    }
    return this.#chatFormat.encode(prompt);
  }

  /** The `max_new_tokens` for which the context has room. */
  #replyLimit(prompt, options, usual) {
    const context = this.manifest.max_length;
    const wanted = options.max_new_tokens || Math.max(usual, options.min_new_tokens + 1);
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
