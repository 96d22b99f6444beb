// From a caller's picture to a network's pixels, as in `inputs/images.py`.

import { InputError, kindOf } from "../checks.js";
import { count } from "../numbers.js";
import { declaredSize } from "./declared-size.js";
import { fileBytes, isFile } from "./files.js";
import { upright, withoutOrientation } from "./orientation.js";
import { resized } from "./resizing.js";

const MAX_PIXELS = 80_000_000;
const ROUNDING = 1e-3; // How far outside 0 to 1 a float may lie, as after a resize.
const TILE = 2048; // A phone refuses a canvas of a photo's size.

const AS_PIXELS = "its decoded pixels, as { data, width, height }";

/** `processing` is the manifest's `image_processing`. The result is as `resizing.js` describes. */
export async function pixelsOf(source, processing) {
  const { size, shortest_edge: edge, crop, resample, channels } = processing;
  const shown = opaque(await decoded(source));
  const picture = channels === 1 ? inGrey(shown) : shown;
  const whole = size ?? inProportion(picture, edge);
  const [rows, columns] = crop ?? whole;
  const box = [Math.floor((whole[0] - rows) / 2), Math.floor((whole[1] - columns) / 2), rows, columns];
  const fitted = resized(picture, whole, resample, box);
  if (fitted.channels === channels) return fitted;
  const data = Uint8Array.from({ length: 3 * rows * columns }, (_, i) => fitted.data[Math.floor(i / 3)]);
  return { ...fitted, data, channels };
}

function inProportion({ width, height }, edge) {
  const long = Math.trunc((edge * Math.max(height, width)) / Math.min(height, width));
  return width <= height ? [long, edge] : [edge, long];
}

async function decoded(source) {
  if (ArrayBuffer.isView(source?.data)) return checkedPixels(source);
  if (!isFile(source) && !(globalThis.createImageBitmap && source?.width !== undefined)) {
    const file = globalThis.createImageBitmap ? "a Blob, a file's bytes, an image element or " : "";
    throw new TypeError(`Give the picture as ${file}${AS_PIXELS}, but it is ${kindOf(source)}.`);
  }
  if (!globalThis.createImageBitmap) {
    throw new TypeError(`Only a browser can decode a picture's file. Here, give ${AS_PIXELS}.`);
  }
  if (!isFile(source)) return drawn(source);
  const file = await fileBytes(source, "The picture");
  const size = declaredSize(file);
  if (size) checkSize(...size);
  const { bytes, orientation } = withoutOrientation(file);
  return upright(await drawn(new Blob([bytes])), orientation);
}

async function drawn(image) {
  let bitmap;
  try {
    await image.decode?.(); // An image element may still be loading.
    // Like Pillow, and so like a checkpoint's training, this leaves a colour profile aside.
    bitmap = await createImageBitmap(image, { imageOrientation: "from-image", colorSpaceConversion: "none" });
  } catch (cause) {
    throw new InputError("The picture is damaged, or in a format that this browser lacks.", { cause });
  }
  try {
    checkSize(bitmap.width, bitmap.height);
    return onWhite(bitmap);
  } finally {
    bitmap.close();
  }
}

function onWhite(bitmap) {
  const { width, height } = bitmap;
  const data = new Uint8Array(3 * width * height);
  const canvas = new OffscreenCanvas(Math.min(width, TILE), Math.min(height, TILE));
  const context = canvas.getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  for (let top = 0; top < height; top += TILE) {
    for (let left = 0; left < width; left += TILE) {
      context.fillRect(0, 0, TILE, TILE);
      context.drawImage(bitmap, -left, -top);
      const tile = context.getImageData(0, 0, Math.min(width - left, TILE), Math.min(height - top, TILE));
      copyColours(tile, data, 3 * (top * width + left), 3 * width);
    }
  }
  return { data, width, height, channels: 3 };
}

function copyColours({ data: tile, width, height }, target, start, stride) {
  for (let row = 0, from = 0; row < height; row++) {
    for (let column = 0, to = start + row * stride; column < width; column++, from += 4) {
      target[to++] = tile[from];
      target[to++] = tile[from + 1];
      target[to++] = tile[from + 2];
    }
  }
}

function checkSize(width, height) {
  if (!(width * height > 0 && width * height <= MAX_PIXELS)) {
    throw new InputError(
      `The picture has ${count(width)} by ${count(height)} pixels, but 1 to ${count(MAX_PIXELS)} ` +
        "pixels are allowed.",
    );
  }
}

function checkedPixels({ data, width, height }) {
  if (![width, height].every((side) => Number.isInteger(side) && side >= 0)) {
    throw new TypeError("The picture's width and height must be integers.");
  }
  checkSize(width, height);
  const channels = data.length / (width * height);
  if (![1, 2, 3, 4].includes(channels)) {
    throw new InputError(
      `The picture's data has ${count(data.length)} values, but must have 1 to 4 for each of its ` +
        `${count(width)} by ${count(height)} pixels.`,
    );
  }
  return { data: asBytes(data), width, height, channels };
}

/** The type alone says what white is. A guess from the values would go wrong in the dark. */
function asBytes(data) {
  const type = data[Symbol.toStringTag];
  if (type.startsWith("Uint8")) return data;
  if (type === "Uint16Array") return new Uint8Array(data.map((value) => (value + 128) / 257));
  if (!type.startsWith("Float")) {
    throw new TypeError(`The picture's data must be bytes, 16 bits or floats, but its type is ${type}.`);
  }
  if (!data.every((value) => value >= -ROUNDING && value <= 1 + ROUNDING)) {
    throw new InputError(
      "The picture's floats must be from 0 to 1. Give values of 0 to 255 as a Uint8Array, and " +
        "leave any normalising to the model.",
    );
  }
  return new Uint8ClampedArray(data.map((value) => value * 255));
}

/** With 2 or 4 channels, the last is alpha. What is transparent becomes white. */
function opaque(picture) {
  const { data: given, width, height, channels } = picture;
  if (channels % 2) return picture;
  const colours = channels - 1;
  const data = new Uint8ClampedArray(width * height * colours);
  for (let from = 0, to = 0; from < given.length; from += channels) {
    const alpha = given[from + colours];
    for (let colour = 0; colour < colours; colour++) {
      data[to++] = (given[from + colour] * alpha) / 255 + 255 - alpha;
    }
  }
  return { data, width, height, channels: colours };
}

/** By the luma of ITU-R 601, with weights of 16 bits, as in Pillow. */
function inGrey(picture) {
  const { data: rgb, width, height, channels } = picture;
  if (channels === 1) return picture;
  const luma = (at) => (19595 * rgb[at] + 38470 * rgb[at + 1] + 7471 * rgb[at + 2] + 32768) >> 16;
  const data = new Uint8Array(width * height).map((_, index) => luma(3 * index));
  return { data, width, height, channels: 1 };
}
