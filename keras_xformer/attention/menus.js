// What the page for a text and the page for a picture both begin with.

import { $, element } from "./dom.js";

export const data = JSON.parse($("data").textContent);

/** The chosen option stays chosen, if it is among the new ones. */
export function offer(select, options) {
  const chosen = select.value;
  select.replaceChildren(...options.map(([value, name]) => new Option(name, value)));
  if (options.some(([value]) => String(value) === chosen)) select.value = chosen;
}

export const numbered = items => items.map((_, i) => [i + 1, i + 1]);

export const within = (index, length) => Math.max(0, Math.min(index, length - 1));

document.title = `Attention in ${data.model}`;
$("model").textContent = data.model;
$("text").textContent = data.text;
$("notes").append(...data.notes.map(note => element("li", {className: "notice"}, note)));
