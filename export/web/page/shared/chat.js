// The conversation. It lasts until "New chat", whichever model replies.

import { $, element } from "./dom.js";
import { following, scrollToEnd } from "./following.js";
import { CUT, notice } from "./results.js";

// Each is sent back as it came, or a server could not reuse the conversation's KV cache.
let messages = [];

export function newChat() {
  messages = [];
  $("conversation").replaceChildren();
}

export async function chat({ model, text, signal, onFinish }) {
  const turns = messages;
  const asked = { role: "user", content: text };
  const reply = new Reply(model.id);
  const question = element("div", { className: "user", dir: "auto" }, text);
  $("conversation").append(question, reply.box);
  $("text").value = "";
  scrollToEnd();
  let ending;
  try {
    for await (const piece of model.chat([...turns, asked], signal, (reason) => (ending = reason))) {
      reply.add(piece);
    }
  } catch (error) {
    // A message that got no reply goes back to be edited. A begun reply stays as far as it came.
    if (reply.isEmpty) {
      question.remove();
      reply.box.remove();
      $("text").value = [text, $("text").value].filter(Boolean).join("\n");
    } else {
      turns.push(asked, reply.message);
      reply.note(signal.aborted ? "Stopped here." : "The reply broke off here.");
    }
    throw error;
  }
  turns.push(asked, reply.message);
  onFinish(ending);
  if (ending === "length") reply.note(CUT);
  else if (!reply.message.content) reply.note("The model wrote no reply.");
}

/** The assistant's `message`, and the `box` that shows it. */
class Reply {
  message = { role: "assistant", content: "" };
  #content = element("div", { className: "assistant", dir: "auto" });
  #thoughts = element("div", { dir: "auto" });
  box = element("div", { className: "reply" }, this.#content);

  constructor(modelName) {
    this.box.dataset.model = modelName;
  }

  get isEmpty() {
    return !this.message.content && !this.message.reasoning_content;
  }

  add({ content, reasoning_content: thought }) {
    following(() => {
      if (thought) this.#think(thought);
      if (content) {
        this.message.content += content;
        this.#content.append(content);
      }
    });
  }

  note(text) {
    following(() => this.box.append(notice(text)));
  }

  #think(thought) {
    if (!this.message.reasoning_content) {
      const summary = element("summary", {}, "Thinking");
      this.box.prepend(element("details", { className: "thinking" }, summary, this.#thoughts));
    }
    this.message.reasoning_content = (this.message.reasoning_content ?? "") + thought;
    this.#thoughts.append(thought);
  }
}
