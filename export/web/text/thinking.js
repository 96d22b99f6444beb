// A reasoning model's thinking, which comes between two tags, as in `generation/thinking.py`.

import { SettledText } from "./settled-text.js";

const [OPENING, CLOSING] = ["<think>", "</think>"];
const EFFORTS = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];
// A model may write the tag again after a template that has written it.
const LEADING_TAGS = new RegExp(`^(?:[ \t\r\n]*${OPENING}){1,2}[ \t\r\n]*`);

const withoutLeadingSpaces = (text) => text.replace(/^[ \t\r\n]+/, "");

function withoutTrailingSpaces(text) {
  let end = text.length;
  while (end && " \t\r\n".includes(text[end - 1])) end -= 1;
  return text.slice(0, end);
}

/** What `chat_template_kwargs` and `reasoning_effort` tell a template. */
export function templateVariables({ chat_template_kwargs: given = {}, reasoning_effort: effort }) {
  if (typeof given !== "object" || given === null || Array.isArray(given)) {
    throw new TypeError("chat_template_kwargs must be an object.");
  }
  if (!["boolean", "undefined"].includes(typeof given.enable_thinking)) {
    throw new TypeError(`enable_thinking must be true or false, but is ${given.enable_thinking}.`);
  }
  if (effort === undefined) return given;
  if (!EFFORTS.includes(effort)) {
    throw new Error(`reasoning_effort must be one of ${EFFORTS.join(", ")}, but is ${effort}.`);
  }
  if (effort === "none" && given.enable_thinking) {
    throw new Error('A reasoning_effort of "none" contradicts enable_thinking. Give only one.');
  }
  const thinks = given.enable_thinking ?? !["none", "minimal"].includes(effort);
  return { reasoning_effort: effort, ...given, enable_thinking: thinks };
}

/** What the prompt holds of the reply's thinking: nothing or its tag. It is null if none can come. */
export function thinkingSoFar(template, prompt, options) {
  const text = withoutTrailingSpaces(prompt);
  const reasons = template.includes(OPENING) || template.includes(CLOSING);
  if (!reasons || text.endsWith(CLOSING)) return null;
  const isOpened = text.endsWith(OPENING);
  const isUnwanted =
    options.reasoning_effort === "none" || options.chat_template_kwargs?.enable_thinking === false;
  if (isUnwanted && (isOpened || !template.includes("enable_thinking"))) {
    throw new Error(
      "This model's chat template has no way to turn thinking off. Leave out reasoning_effort " +
        "and enable_thinking: the thinking is set apart from the answer anyway.",
    );
  }
  return isOpened ? OPENING : "";
}

/** Tells one reply's thinking from its answer. Only a tag at the very start opens the thinking. */
export class Thinking {
  #tokenizer;
  #soFar;
  #specialTags;
  #text;
  #settled = "";
  #sent = 0;

  /** `soFar` is from `thinkingSoFar`. */
  constructor(tokenizer, soFar) {
    this.#tokenizer = tokenizer;
    this.#soFar = soFar;
    const tags = [OPENING, CLOSING].filter((tag) => tokenizer.specialTokens.includes(tag));
    this.#specialTags = tags.map((tag) => tokenizer.idOf(tag));
    this.#text = new SettledText(tokenizer, (ids) => this.#decode(ids), [CLOSING]);
  }

  /** The text after the thinking, as far as it is certain to be that. */
  answer(ids, isLast) {
    const text = this.#decode(ids);
    if (!text.startsWith(OPENING)) return OPENING.startsWith(text) && !isLast ? "" : text;
    const end = text.indexOf(CLOSING);
    return end < 0 ? "" : withoutLeadingSpaces(text.slice(end + CLOSING.length));
  }

  /** The thinking that has not been given out yet, for all ids so far. */
  more(ids, isLast) {
    if (this.#text.hasStopped) return "";
    this.#settled += this.#text.more(ids, isLast);
    if (!this.#settled.startsWith(OPENING)) return "";
    const text = withoutTrailingSpaces(this.#settled.replace(LEADING_TAGS, ""));
    if (OPENING.startsWith(text) && !isLast && !this.#text.hasStopped) return "";
    const piece = text.slice(this.#sent);
    this.#sent = text.length;
    return piece;
  }

  /** The whole reply, with its tags even if they are special tokens. */
  #decode(ids) {
    let [text, start] = [this.#soFar, 0];
    for (const [index, id] of ids.entries()) {
      if (!this.#specialTags.includes(id)) continue;
      text += this.#tokenizer.continuation(ids.slice(start, index)) + this.#tokenizer.piece(id);
      start = index + 1;
    }
    return withoutLeadingSpaces(text + this.#tokenizer.continuation(ids.slice(start)));
  }
}
