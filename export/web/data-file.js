// The second file that holds a large model's weights, and whether it is that model's own.
// Its stamp is a tensor whose bytes are its own name, as `runtime/onnx_data.py` explains.

import { beside, checkedSource, chunks } from "./sources.js";

const STAMP = "keras_xformer.weights.";

/**
 * What the graph expects of its data file, and its `source`. Null if it has none.
 * `given` is the caller's. Without it, the file is sought beside the model.
 */
export function findDataFile(tensors, modelSource, given) {
  const stored = tensors.filter(({ place }) => place);
  if (!stored.length) return null;
  const name = stored[0].place.location;
  if (/[/\\]/.test(name) || stored.some(({ place }) => place.location !== name)) {
    throw new Error("The model's weights must all lie in one file beside it. Export it again.");
  }
  if (given === undefined && typeof modelSource !== "string") {
    throw new MissingDataError(
      `The model's weights are in ${name}, which is missing. Give that file as the option data, ` +
        "or load the model by its path or URL.",
      name,
    );
  }
  const stamp = stored.find((tensor) => tensor.name.startsWith(STAMP));
  return {
    name,
    source: given === undefined ? beside(modelSource, name) : checkedSource(given, "data"),
    size: stored.reduce((most, { place }) => Math.max(most, place.offset + place.length), 0),
    stamp: stamp && { text: stamp.name, offset: stamp.place.offset },
  };
}

export class MissingDataError extends Error {
  constructor(message, fileName) {
    super(message);
    this.fileName = fileName;
  }
}

/** Fills the `size` bytes that `target()` gives. It is asked each time, as a heap may grow. */
export async function readDataFile(file, target, signal, onShare) {
  const { source, size } = file;
  let done = 0;
  try {
    for await (const chunk of chunks(source, signal)) {
      const needed = chunk.subarray(0, size - done);
      target().set(needed, done);
      done += needed.length;
      onShare?.(done / size);
      if (done === size) break;
    }
  } catch (cause) {
    signal?.throwIfAborted();
    throw unreadable(file, cause);
  }
  const { offset, length } = stampPlace(file);
  checkDataFile(file, done, target().subarray(offset, offset + length));
}

/** A graph without a stamp is an older one. Its data file must not begin with a stamp either. */
export function stampPlace({ stamp }) {
  return { offset: stamp?.offset ?? 0, length: (stamp?.text ?? STAMP).length };
}

/** `bytes` are those at its `stampPlace`. */
export function checkDataFile({ name, size, stamp }, foundSize, bytes) {
  if (foundSize < size)
    throw new Error(`${name} is cut short, or is another export's. Copy both files.`);
  const text = String.fromCharCode(...bytes);
  const isOwn = stamp ? text === stamp.text : text !== STAMP;
  if (!isOwn) throw new Error(`${name} holds the weights of another export. Copy both files.`);
}

export function unreadable({ name }, cause) {
  const problem = `is missing or cannot be read (${cause.message})`;
  return new Error(`The model's weights are in ${name}, which ${problem}.`, { cause });
}

/** As the session option `externalData` of onnxruntime-web takes it. */
export async function externalData(file, signal, onShare) {
  if (!file) return [];
  const data = new Uint8Array(file.size);
  await readDataFile(file, () => data, signal, onShare);
  return [{ path: file.name, data }];
}
