// Writing bytes, for ONNX's protocol buffers and for WebAssembly.

/** A number that is not negative, at seven bits to a byte. Both formats write sizes so. */
export function varint(number) {
  return number < 128 ? [number] : [(number % 128) + 128, ...varint(Math.floor(number / 128))];
}

export function byteCount(parts) {
  return parts.reduce((sum, part) => sum + part.length, 0);
}

export function join(parts) {
  const joined = new Uint8Array(byteCount(parts));
  let end = 0;
  for (const part of parts) {
    joined.set(part, end);
    end += part.length;
  }
  return joined;
}
