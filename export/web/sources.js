// Reading a file that is given as bytes, as a Blob, by a URL or, in Node, by a path.

import { join } from "./bytes.js";

export const IS_NODE = Boolean(globalThis.process?.versions?.node);
const CHUNK_BYTES = 2 ** 20;

/** As a Uint8Array, a Blob or a string, which can all be sent to a worker. */
export function checkedSource(source, subject) {
  if (source instanceof ArrayBuffer) return new Uint8Array(source);
  if (source instanceof Uint8Array || source instanceof Blob) return source;
  if (source instanceof URL) return source.href;
  if (typeof source !== "string") {
    throw new TypeError(
      `Give ${subject} as a path, a URL, a Blob, a Uint8Array or an ArrayBuffer.`,
    );
  }
  if (IS_NODE) return source;
  return new URL(source, globalThis.document?.baseURI ?? location.href).href;
}

/** The path or URL of the file with this name in the same folder. */
export function beside(address, name) {
  if (isUrl(address)) return new URL(encodeURIComponent(name), address).href;
  return address.replace(/[^/\\]*$/, () => name);
}

export async function readAll(source, signal) {
  if (source instanceof Uint8Array) return source;
  const path = localPath(source);
  if (path !== null) {
    const { readFile } = await nodeModule("node:fs/promises");
    const { buffer, byteOffset, length } = await readFile(path, { signal });
    return new Uint8Array(buffer, byteOffset, length);
  }
  const parts = [];
  for await (const chunk of chunks(source, signal)) parts.push(new Uint8Array(chunk));
  return join(parts);
}

/** Its bytes in parts, so that a large file need not be held twice. The next overwrites a part. */
export async function* chunks(source, signal) {
  if (source instanceof Uint8Array) return yield source;
  if (source instanceof Blob) return yield* streamed(source.stream(), signal);
  const path = localPath(source);
  if (path !== null) {
    const { createReadStream } = await nodeModule("node:fs");
    return yield* createReadStream(path, { highWaterMark: CHUNK_BYTES, signal });
  }
  yield* streamed((await fetched(source, signal)).body, signal);
}

/** In Node, a file on this machine as `node:fs` takes it. Null for any other source. */
export function localPath(source) {
  if (!IS_NODE || typeof source !== "string") return null;
  if (!isUrl(source)) return source;
  return source.startsWith("file:") ? new URL(source) : null;
}

/** A module that only Node has. The comments keep bundlers from packing it for a browser. */
export function nodeModule(name) {
  return import(/* webpackIgnore: true */ /* @vite-ignore */ name);
}

export async function fetched(url, signal) {
  const response = await fetch(url, { signal });
  if (!response.ok) throw new Error(`${url} gave the status ${response.status}.`);
  return response;
}

function isUrl(address) {
  return /^[a-z][a-z\d+.-]+:/i.test(address); // One letter is a drive.
}

async function* streamed(stream, signal) {
  const reader = readerOf(stream);
  try {
    let part = await reader.read(new Uint8Array(CHUNK_BYTES));
    while (!part.done) {
      signal?.throwIfAborted();
      yield part.value;
      part = await reader.read(new Uint8Array(part.value.buffer));
    }
  } finally {
    reader.cancel().catch(() => {});
  }
}

/** One that fills our buffer, if there is such. The others leave a file's worth of garbage. */
function readerOf(stream) {
  try {
    return stream.getReader({ mode: "byob" });
  } catch {
    return stream.getReader();
  }
}
