// Giving out text while it is being generated, and ending it at a stop string.

import { checkText } from "../checks.js";
import { byteOf } from "./subwords.js";

/** Gives out the text of growing ids, each part as soon as no later token can change it. */
export class SettledText {
  #tokenizer;
  #decode;
  #stops;
  #sent = 0;
  hasStopped = false; // Whether a stop string has come.

  constructor(tokenizer, decode, stops) {
    this.#tokenizer = tokenizer;
    this.#decode = decode;
    this.#stops = stops;
  }

  /** What has not been given out yet, for all ids so far. */
  more(ids, isLast) {
    const start = this.#sent;
    // The next token may complete the last bytes, or spoil them.
    const isWhole = (id) => byteOf(this.#tokenizer.piece(id)) === undefined;
    const settled = isLast ? ids : ids.slice(0, ids.findLastIndex(isWhole) + 1);
    const text = this.#decode(settled, isLast);
    let end = isLast ? text.length : Math.max(this.#certain(text), start);
    const cut = beforeStop(text, this.#stops).length;
    if (cut <= end && cut < text.length) {
      end = cut;
      this.hasStopped = true;
    }
    this.#sent = end;
    return text.slice(start, end);
  }

  /** The length of the text before what may be the beginning of a character or a stop string. */
  #certain(text) {
    let end = text.length;
    while (text[end - 1] === "\ufffd") end -= 1;
    const longest = Math.max(1, ...this.#stops.map((stop) => stop.length));
    for (let start = Math.max(end - longest + 1, 0); start < end; start++) {
      if (this.#stops.some((stop) => stop.startsWith(text.slice(start, end)))) return start;
    }
    return end;
  }
}

/** A caller's stop strings as an array. */
export function checkedStops(stop) {
  const stops = [stop ?? []].flat();
  for (const text of stops) checkText(text, "A stop string");
  if (stops.includes("")) throw new Error("A stop string cannot be empty.");
  return stops;
}

/** `text` up to the first of `stops`. */
function beforeStop(text, stops) {
  const places = stops.map((stop) => text.indexOf(stop)).filter((place) => place >= 0);
  return text.slice(0, Math.min(text.length, ...places));
}
