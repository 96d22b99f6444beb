// SentencePiece's normalization table, which T5's and Marian's tokenizers carry. The JavaScript
// library ignores it and uses NFKC, which gives other ids where marks are stacked on a letter.

const graphemes = new Intl.Segmenter();
const encoder = new TextEncoder();
const decoder = new TextDecoder("utf-8", { ignoreBOM: true });

/** The function that normalizes an `Aligned` as Python's `Precompiled` does with this table. */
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

  /** What each of a grapheme's characters becomes. */
  function replace(grapheme) {
    const characters = Array.from(grapheme);
    // Only a grapheme of under six bytes is looked up whole.
    const whole = encoder.encode(grapheme).length < 6 ? lookUp(grapheme) : undefined;
    if (whole === undefined) return characters.map((character) => lookUp(character) ?? character);
    const rest = Array.from(whole);
    const last = characters.length - 1;
    return characters.map((_, index) => (index < last ? rest.splice(0, 1) : rest).join(""));
  }

  return (aligned) => aligned.rewrite(graphemesOf(aligned.text).flatMap(replace));
}

/** Node 20 takes time for the whole text at each grapheme, so it gets a word at a time. */
function graphemesOf(text) {
  const words = text.split(/(?<=[!-~])(?= )/);
  return words.flatMap((word) => Array.from(graphemes.segment(word), ({ segment }) => segment));
}
