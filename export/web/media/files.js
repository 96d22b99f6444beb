// A picture's or a recording's file, as a caller gives it. A string is never taken for a URL.

import { InputError } from "../checks.js";

export function isFile(source) {
  return source instanceof Blob || source instanceof ArrayBuffer || source instanceof Uint8Array;
}

/** `subject` begins the message, as in "The picture". */
export async function fileBytes(file, subject) {
  if (file instanceof Uint8Array) return file;
  try {
    return new Uint8Array(file instanceof Blob ? await file.arrayBuffer() : file);
  } catch (cause) {
    throw new InputError(`${subject} could not be read. It may be a folder, or have been moved.`, { cause });
  }
}
