// Conversations as the tokens that a checkpoint was trained on.

import { Template } from "@huggingface/jinja";

import { checkText } from "../checks.js";
import { anyOf, strip } from "./patterns.js";

// A noncharacter, which no text is meant to hold. It goes inside each special token that a message
// spells, and the prompt is tokenized in parts between these. So a message cannot end its turn.
const BREAK = "\ufdd0";
const ROLES = new Map([
  ["human", "user"],
  ["gpt", "assistant"],
  ["developer", "system"],
]);
// What a template is given anyway, and what transformers would not take for a variable.
const OWN_NAMES = `messages tools documents add_generation_prompt continue_final_message
  chat_template raise_exception strftime_now namespace range dict self`.split(/\s+/);

export class ChatFormat {
  #tokenizer;
  #template;
  #special;
  #specialOrSign;

  constructor(tokenizer) {
    if (!tokenizer.chatTemplate) {
      throw new Error(
        "This model has no chat template, so it can only continue text. Use an " +
          "instruction-tuned checkpoint.",
      );
    }
    this.#tokenizer = tokenizer;
    const specials = tokenizer.specialTokens.filter((token) => [...token].length > 1);
    const signs = specials.map(([first]) => first).filter((x) => !/[\p{L}\p{N}\s]/u.test(x));
    this.#special = startOfAny(specials);
    this.#specialOrSign = startOfAny([...specials, ...new Set(signs)]);
  }

  /**
   * The text after which the reply comes, for `encode`. One string is a user's message.
   * `variables` are a caller's settings for the template, such as `enable_thinking`.
   */
  prompt(conversation, variables = {}) {
    const messages = checkedMessages(conversation);
    const own = Object.keys(variables).find((x) => OWN_NAMES.includes(x) || x.endsWith("_token"));
    if (own) throw new Error(`chat_template_kwargs cannot set ${own}.`);
    // A template that deletes or joins text can make a special token out of its parts. Then a break
    // must follow each sign that can begin one. That is not the rule, since it changes the tokens.
    const [usual, broken] = [this.#special, this.#specialOrSign].map((toBreak) =>
      this.#render(...guarded([messages, variables], toBreak)),
    );
    const specialsOf = (text) => [...text.matchAll(this.#special)].map((x) => x[1]).join(BREAK);
    return specialsOf(usual) === specialsOf(broken) ? usual : broken;
  }

  encode(prompt) {
    return prompt.split(BREAK).flatMap((part) => this.#tokenizer.encodeUnframed(part));
  }

  #render(messages, variables) {
    try {
      this.#template ??= new Template(this.#tokenizer.chatTemplate);
      return this.#template.render({
        ...variables,
        ...this.#tokenizer.namedTokens,
        messages,
        add_generation_prompt: true,
        tools: null,
        documents: null,
      });
    } catch (cause) {
      throw new Error(`The chat template failed: ${cause.message}`, { cause });
    }
  }
}

/** Matches the first character of each. Its group is the whole text. */
function startOfAny(texts) {
  return new RegExp(`(?=(${anyOf(texts)}))[^]`, "gu");
}

/** With a break after each match in any of its texts. */
function guarded(value, toBreak) {
  if (typeof value === "string") return value.replace(toBreak, `$&${BREAK}`);
  if (Array.isArray(value)) return value.map((part) => guarded(part, toBreak));
  if (typeof value !== "object" || value === null) return value;
  return Object.fromEntries(guarded(Object.entries(value), toBreak));
}

function checkedMessages(conversation) {
  const isText = typeof conversation === "string";
  const messages = isText ? [{ role: "user", content: conversation }] : conversation;
  if (!Array.isArray(messages) || !messages.length) {
    throw new TypeError('A conversation is an array like [{ role: "user", content: "Hello" }].');
  }
  return messages.map((message, index) => {
    const { role, content, reasoning_content: thinking, ...others } = message ?? {};
    const [other] = Object.keys(others);
    if (other) {
      const known = "role, content and reasoning_content";
      throw new Error(`Message ${index + 1} has ${other}, but only ${known} are supported.`);
    }
    checkText(role, `The role of message ${index + 1}`);
    checkText(content, `The content of message ${index + 1}`);
    const name = strip(role).toLowerCase();
    const checked = { role: ROLES.get(name) ?? name, content };
    if (thinking === undefined || thinking === null) return checked;
    checkText(thinking, `The reasoning_content of message ${index + 1}`);
    return { ...checked, reasoning_content: thinking };
  });
}
