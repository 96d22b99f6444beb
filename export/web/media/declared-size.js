// The size that a picture's file declares. A browser tells it only once it has decoded the file.

/** `[width, height]`, or null if the format is another, or the header is damaged. */
export function declaredSize(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const text = (start, length) => String.fromCharCode(...bytes.subarray(start, start + length));
  try {
    if (text(1, 3) === "PNG") return [view.getUint32(16), view.getUint32(20)];
    if (text(0, 2) === "\xff\xd8") return ofJpeg(view);
    if (text(0, 3) === "GIF") return [view.getUint16(6, true), view.getUint16(8, true)];
    if (text(0, 2) === "BM") return ofBmp(view);
    if (text(8, 4) === "WEBP") return ofWebp(view, text(12, 4));
    if (text(4, 4) === "ftyp") return ofAvif(view, text, 0, bytes.length);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error;
  }
  return null;
}

const START_OF_FRAME = [0xc0, 0xc1, 0xc2, 0xc3, 0xc5, 0xc6, 0xc7, 0xc9, 0xca, 0xcb, 0xcd, 0xce, 0xcf];

/** Segments are skipped whole, since one may hold a thumbnail. Decoders skip stray bytes too. */
function ofJpeg(view) {
  for (let at = 2; ; ) {
    const marker = view.getUint8(at) === 0xff ? view.getUint8(at + 1) : 0;
    if (START_OF_FRAME.includes(marker)) return [view.getUint16(at + 7), view.getUint16(at + 5)];
    const hasLength = marker >= 0xc0 && marker !== 0xff && !(marker >= 0xd0 && marker <= 0xd9);
    at += hasLength ? 2 + view.getUint16(at + 2) : 1;
  }
}

function ofBmp(view) {
  const isOldest = view.getUint32(14, true) === 12;
  if (isOldest) return [view.getUint16(18, true), view.getUint16(20, true)];
  return [view.getInt32(18, true), Math.abs(view.getInt32(22, true))];
}

function ofWebp(view, chunk) {
  const bits = (at, skipped, count) => (view.getUint32(at, true) >>> skipped) % 2 ** count;
  if (chunk === "VP8X") return [bits(24, 0, 24) + 1, bits(26, 8, 24) + 1];
  if (chunk === "VP8L") return [bits(21, 0, 14) + 1, bits(21, 14, 14) + 1];
  return [bits(26, 0, 14), bits(26, 16, 14)];
}

// The boxes on the way to the sizes, with the bytes that each has before the boxes inside it.
const AVIF_PATH = Object.entries({ meta: 12, iprp: 8, ipco: 8 });

/** The largest of its pictures, which may be tiles and thumbnails. HEIC has the same form. */
function ofAvif(view, text, start, end, depth = 0) {
  let largest = null;
  for (let at = start; at + 8 <= end; at += Math.max(view.getUint32(at), 8)) {
    const [inner, skipped] = AVIF_PATH[depth] ?? [];
    const type = text(at + 4, 4);
    if (type === inner) return ofAvif(view, text, at + skipped, at + view.getUint32(at), depth + 1);
    if (type !== "ispe") continue;
    const size = [view.getUint32(at + 12), view.getUint32(at + 16)];
    if (!largest || size[0] * size[1] > largest[0] * largest[1]) largest = size;
  }
  return largest;
}
