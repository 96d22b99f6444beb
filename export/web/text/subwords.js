// The `model` of a tokenizer.json. The library finds a word's pieces, and this finds their spans.

const encoder = new TextEncoder();

/** The function from a word, an `Aligned`, to its tokens: `{piece, span}`. */
export function subwordsOf(model) {
  const { type, continuing_subword_prefix: prefix } = model.config;
  if (type === "WordPiece") return (word) => wordPieces(model, word);
  if (type === "Unigram") return (word) => located(model, word, model.tokenize(word.text));
  if (type === "BPE" && !prefix) return (word) => bytePairs(model, word);
  throw new Error(`This kind of ${type} tokenizer is not supported in JavaScript.`);
}

function wordPieces(model, word) {
  const pieces = model.encode([word.text]);
  if (pieces[0] === model.unk_token) return [{ piece: pieces[0], span: word.span() }];
  let to = 0;
  return pieces.map((piece, index) => {
    const from = to;
    to += piece.length - (index ? model.config.continuing_subword_prefix.length : 0);
    return { piece, span: word.span(from, to) };
  });
}

function bytePairs(model, word) {
  const isKnown = (piece) => model.tokens_to_ids.has(piece);
  if (model.ignore_merges && isKnown(word.text)) return located(model, word, [word.text]);
  // With no way to write an unknown character, Python drops it before it merges the rest.
  const dropsUnknown = !model.unk_token && !model.byte_fallback;
  const kept = dropsUnknown ? word.map((character) => (isKnown(character) ? character : "")) : word;
  return located(model, kept, model.bpe(kept.text));
}

/** Pieces that join to the word. One that the vocabulary lacks becomes bytes, or unknown. */
function located(model, word, pieces) {
  const isKnown = (piece) => model.tokens_to_ids.has(piece);
  const tokens = [];
  let to = 0;
  for (const piece of pieces) {
    const from = to;
    to = Math.min(to + piece.length, word.text.length); // The last may have an end-of-word suffix.
    const span = word.span(from, to);
    const spelled = isKnown(piece) || !model.config.byte_fallback ? [piece] : bytePieces(piece);
    if (spelled.every(isKnown)) {
      tokens.push(...spelled.map((piece) => ({ piece, span })));
    } else if (model.fuse_unk && tokens.at(-1)?.piece === model.unk_token) {
      tokens.at(-1).span[1] = span[1];
    } else if (model.unk_token) {
      tokens.push({ piece: model.unk_token, span });
    }
  }
  return tokens;
}

function bytePieces(text) {
  const hex = (byte) => byte.toString(16).toUpperCase().padStart(2, "0");
  return Array.from(encoder.encode(text), (byte) => `<0x${hex(byte)}>`);
}

/** The byte that a piece such as `<0x0A>` stands for, or undefined. */
export function byteOf(piece) {
  return /^<0x[0-9A-F]{2}>$/.test(piece) ? parseInt(piece.slice(3), 16) : undefined;
}
