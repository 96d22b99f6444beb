// EXIF's orientation where not all browsers apply it: in a WebP file, and after a PNG's pixels.

const ORIENTATION_TAG = 0x0112;
const [IN_WEBP, IN_PNG] = [12, 8]; // Where a file's chunks begin.

const nameAt = (bytes, at) => String.fromCharCode(...bytes.subarray(at, at + 4));

/** A WebP or PNG file's `orientation`, from 1 to 8, and its `bytes` without that. Other files give 1. */
export function withoutOrientation(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  let found = null;
  try {
    if (nameAt(bytes, 8) === "WEBP") found = takenFromWebp(bytes, view);
    if (nameAt(bytes, 0) === "\x89PNG") found = takenFromPng(bytes, view);
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // A viewer ignores damaged EXIF too.
  }
  return found ?? { orientation: 1, bytes };
}

function takenFromWebp(bytes, view) {
  for (let at = IN_WEBP; at < bytes.length; ) {
    const size = view.getUint32(at + 4, true);
    const place = nameAt(bytes, at) === "EXIF" && placeInExif(view, at + (nameAt(bytes, at + 8) === "Exif" ? 14 : 8));
    if (place) return { orientation: bytes[place], bytes: new Uint8Array(bytes).fill(1, place, place + 1) };
    at += 8 + size + (size % 2);
  }
  return null;
}

/** The whole chunk goes, since a changed one would fail its checksum. */
function takenFromPng(bytes, view) {
  for (let at = IN_PNG; nameAt(bytes, at + 4) !== "IEND"; ) {
    const end = at + 12 + view.getUint32(at);
    const place = nameAt(bytes, at + 4) === "eXIf" && placeInExif(view, at + 8);
    if (place) return { orientation: bytes[place], bytes: new Uint8Array(bytes).copyWithin(at, end).subarray(0, at - end) };
    at = end;
  }
  return null;
}

/** Of the orientation's low byte. EXIF is a TIFF directory, with 12 bytes for each tag. */
function placeInExif(view, start) {
  const isLittle = view.getUint8(start) === "I".charCodeAt(0);
  const directory = start + view.getUint32(start + 4, isLittle);
  for (let index = 0; index < view.getUint16(directory, isLittle); index++) {
    const entry = directory + 2 + 12 * index;
    if (view.getUint16(entry, isLittle) === ORIENTATION_TAG) return entry + (isLittle ? 8 : 9);
  }
  return null;
}

/** A picture of `resizing.js`, turned and mirrored as that orientation says. */
export function upright(picture, orientation) {
  if (!(orientation >= 2 && orientation <= 8)) return picture;
  const { data: stored, width: storedWidth, height: storedHeight, channels } = picture;
  const isSideways = orientation >= 5;
  const [fromRight, fromBottom] = [[2, 3, 7, 8].includes(orientation), [3, 4, 6, 7].includes(orientation)];
  const [width, height] = isSideways ? [storedHeight, storedWidth] : [storedWidth, storedHeight];
  const data = new Uint8Array(stored.length);
  for (let row = 0, from = 0; row < storedHeight; row++) {
    const y = fromBottom ? storedHeight - 1 - row : row;
    for (let column = 0; column < storedWidth; column++) {
      const x = fromRight ? storedWidth - 1 - column : column;
      const to = channels * (isSideways ? x * width + y : y * width + x);
      for (let channel = 0; channel < channels; channel++) data[to + channel] = stored[from++];
    }
  }
  return { data, width, height, channels };
}
