// EXIF's orientation in a WebP file. Browsers apply it in the other formats, but not all in this.

const ORIENTATION_TAG = 0x0112;
const IN_FILE = 12; // Where a WebP file's chunks begin.

/** The file's `orientation`, from 1 to 8, and its `bytes` with that set to 1 if they are WebP. */
export function withoutWebpOrientation(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.length);
  const name = (at) => String.fromCharCode(...bytes.subarray(at, at + 4));
  try {
    for (let at = IN_FILE; name(8) === "WEBP" && at < bytes.length; ) {
      const size = view.getUint32(at + 4, true);
      const place = name(at) === "EXIF" && placeInExif(view, at + (name(at + 8) === "Exif" ? 14 : 8));
      if (place) return { orientation: bytes[place], bytes: new Uint8Array(bytes).fill(1, place, place + 1) };
      at += 8 + size + (size % 2);
    }
  } catch (error) {
    if (!(error instanceof RangeError)) throw error; // A viewer ignores damaged EXIF too.
  }
  return { orientation: 1, bytes };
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
