// SentencePiece's normalization table, which T5's and Marian's tokenizers carry. The JavaScript
// library ignores it and uses NFKC, which gives other ids where marks are stacked on a letter.

const graphemes = new Intl.Segmenter();
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** The function that normalizes a text as Python's `Precompiled` does with this table. */
export function charsmapNormalizer(base64) {
  // The size of a double-array trie, that trie, then the replacements, each ended by a zero.
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const size = new DataView(bytes.buffer).getUint32(0, true);
  const units = new Uint32Array(bytes.buffer, 4, size / 4);
  const replacements = bytes.subarray(4 + size);
  const children = (node) => node ^ ((units[node] >>> 10) << (units[node] & 0x200 ? 8 : 0));

  /** The replacement of the shortest entry that `text` begins with, if there is one. */
  function lookUp(text) {
    let node = 0;
    for (const byte of encoder.encode(text)) {
      node = children(node) ^ byte;
      if (!byte || (units[node] & 0x800000ff) !== byte) return undefined;
      if (units[node] & 0x100) {
        const start = units[children(node)] & 0x7fffffff;
        return decoder.decode(replacements.subarray(start, replacements.indexOf(0, start)));
      }
    }
    return undefined;
  }

  // Only a grapheme of under six bytes is looked up whole.
  const replace = ({ segment }) =>
    (encoder.encode(segment).length < 6 ? lookUp(segment) : undefined) ??
    Array.from(segment, (character) => lookUp(character) ?? character).join("");
  return (text) => Array.from(graphemes.segment(text), replace).join("");
}
