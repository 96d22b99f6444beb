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
]);

export class ChatFormat {
  #tokenizer;
  #template;
  #special;

  constructor(tokenizer) {
    if (!tokenizer.chatTemplate) {
      throw new Error(
        "This model has no chat template, so it can only continue text. Use an " +
          "instruction-tuned checkpoint.",
      );
    }
    this.#tokenizer = tokenizer;
    const specials = tokenizer.specialTokens.filter((token) => [...token].length > 1);
    this.#special = new RegExp(`(?=${anyOf(specials)})[^]`, "gu");
  }

  /** The text after which the reply comes, for `encode`. One string is a user's message. */
  prompt(conversation) {
    const messages = checkedMessages(conversation).map(({ role, content }) => ({
      role: this.#guarded(role),
      content: this.#guarded(content),
    }));
    try {
      this.#template ??= new Template(this.#tokenizer.chatTemplate);
      return this.#template.render({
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

  encode(prompt) {
    return prompt.split(BREAK).flatMap((part) => this.#tokenizer.encodeUnframed(part));
  }

  #guarded(text) {
    return text.replace(this.#special, `$&${BREAK}`);
  }
}

function checkedMessages(conversation) {
  const isText = typeof conversation === "string";
  const messages = isText ? [{ role: "user", content: conversation }] : conversation;
  if (!Array.isArray(messages) || !messages.length) {
    throw new TypeError('A conversation is an array like [{ role: "user", content: "Hello" }].');
  }
  return messages.map((message, index) => {
    const { role, content, ...others } = message ?? {};
    const [other] = Object.keys(others);
    if (other) {
      throw new Error(`Message ${index + 1} has ${other}, but only role and content are supported.`);
    }
    checkText(role, `The role of message ${index + 1}`);
    checkText(content, `The content of message ${index + 1}`);
    const name = strip(role).toLowerCase();
    return { role: ROLES.get(name) ?? name, content };
  });
}
