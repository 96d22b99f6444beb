// What all three pages build their elements with. A string always becomes text, and never markup.

export const $ = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

/** As in 12,345. */
export const count = (number) => number.toLocaleString("en");
