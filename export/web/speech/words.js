// The words of a transcript, as in `tasks/transcripts.py`.

// Chinese and Japanese are written without spaces, in characters of double width.
const WIDE = String.raw`\u3000-\u30ff\u3400-\u9fff\uf900-\ufaff\uff00-\uffef`;
const UNSPACED = new RegExp(`[${WIDE}\\u0e00-\\u109f\\u1780-\\u17ff]`); // Also from Thai to Khmer.
const IS_WIDE = new RegExp(`[${WIDE}]`, "g");
const WORD = new RegExp(`\\s*(?:[${WIDE}][、。，！？：；」』）]*|[^\\s${WIDE}]+)`, "g");

/** Each with the space before it. In Chinese and Japanese, each character is one. */
export const wordsOf = (text) => text.match(WORD) ?? [];

/** In columns. */
export const widthOf = (text) => [...text].length + (text.match(IS_WIDE)?.length ?? 0);

/** On one line, with a space between them unless their script has none. */
export function asOneText(texts) {
  const parts = texts.map((text) => text.trim().replace(/\s+/g, " ")).filter(Boolean);
  const isApart = (index) => index && !(UNSPACED.test(parts[index - 1].at(-1)) && UNSPACED.test(parts[index][0]));
  return parts.map((text, index) => (isApart(index) ? ` ${text}` : text)).join("");
}

/** It is high for a text that repeats itself. */
export async function compressionRatio(text) {
  const blob = new Blob([text]);
  const compressed = new Response(blob.stream().pipeThrough(new CompressionStream("deflate")));
  return blob.size / (await compressed.arrayBuffer()).byteLength;
}

/** From each place in `first` to its place in `second`: the longest common run, and so on each side. */
export function matches(first, second, [a, aStop, b, bStop] = [0, first.length, 0, second.length]) {
  let [from, to, size] = [a, b, 0];
  for (let i = a; i < aStop; i++) {
    for (let j = b; j < bStop; j++) {
      let run = 0;
      while (i + run < aStop && j + run < bStop && first[i + run] === second[j + run]) run += 1;
      if (run > size) [from, to, size] = [i, j, run];
    }
  }
  if (!size) return new Map();
  return new Map([
    ...matches(first, second, [a, from, b, to]),
    ...Array.from({ length: size }, (_, index) => [from + index, to + index]),
    ...matches(first, second, [from + size, aStop, to + size, bStop]),
  ]);
}
