// The parts of an ONNX file that onnxruntime-web does not show: metadata and optional inputs.

import { PbfReader, PbfWriter } from "pbf";

import { ARRAYS } from "./tensors.js";

const FORMAT_VERSION = 4;

// Field numbers in onnx.proto.
const MODEL = { graph: 7, metadata: 14 };
const GRAPH = { initializer: 5, input: 11 };
const TENSOR = { dims: 1, type: 2, name: 8, data: 9, externalData: 13 };
const ENTRY = { key: 1, value: 2 };
const INPUT = { name: 1 };

const TYPES = { 1: "float32", 7: "int64", 9: "bool" }; // Those that optional inputs have.
const WITH_LENGTH = 2; // The wire type of strings and messages.

/** The manifest and the tokenizer's definition, if this is a file that we can read. */
export function describe(bytes) {
  let metadata;
  try {
    metadata = readMetadata(bytes);
  } catch (cause) {
    throw new Error("The model is not an ONNX file, or is cut short.", { cause });
  }
  if (!metadata.has("keras_xformer.json")) {
    throw new Error("The model was not exported by keras_xformer.");
  }
  const manifest = JSON.parse(metadata.get("keras_xformer.json"));
  if (!(manifest.format_version <= FORMAT_VERSION)) {
    throw new Error(
      `The model has format version ${manifest.format_version}, but this client reads up to ` +
        `${FORMAT_VERSION}. Use the client of a later keras_xformer.`,
    );
  }
  return { manifest, definition: metadata.get("tokenizer.json") };
}

function readMetadata(bytes) {
  const entries = all(fields(bytes), MODEL.metadata).map(fields);
  return new Map(entries.map((entry) => [text(entry, ENTRY.key), text(entry, ENTRY.value)]));
}

/**
 * A copy of the model in which the optional inputs are required, and their default tensors.
 * An optional input is one that has an initializer, and onnxruntime-web refuses to feed those.
 */
export function requireOptions(bytes) {
  const model = fields(bytes);
  const graph = fields(all(model, MODEL.graph)[0]);
  const inputs = all(graph, GRAPH.input).map((input) => text(fields(input), INPUT.name));
  const defaults = {};
  const kept = [];
  for (const field of graph) {
    const tensor = field.number === GRAPH.initializer && fields(field.value);
    if (tensor && all(tensor, TENSOR.externalData).length) {
      throw new Error("The model keeps its weights in a .onnx.data file, which is not supported.");
    }
    if (tensor && inputs.includes(text(tensor, TENSOR.name))) {
      defaults[text(tensor, TENSOR.name)] = plainTensor(tensor);
    } else {
      kept.push(field.whole);
    }
  }
  if (kept.length === graph.length) return { model: bytes, defaults };
  const header = new PbfWriter();
  header.writeTag(MODEL.graph, WITH_LENGTH);
  header.writeVarint(size(kept));
  const others = model.filter(({ number }) => number !== MODEL.graph).map(({ whole }) => whole);
  return { model: join([...others, header.finish(), ...kept]), defaults };
}

/** A message's fields, as views of its bytes. */
function fields(bytes) {
  const reader = new PbfReader(bytes);
  const found = [];
  while (reader.pos < bytes.length) {
    const start = reader.pos;
    const tag = reader.readVarint();
    const value = (tag & 7) === WITH_LENGTH ? reader.readBytes() : reader.readVarint();
    if (tag < 8 || reader.pos > bytes.length) throw new Error("Not a whole message.");
    found.push({ number: tag >> 3, value, whole: bytes.subarray(start, reader.pos) });
  }
  return found;
}

function all(message, number) {
  return message.filter((field) => field.number === number).map(({ value }) => value);
}

function text(message, number) {
  return new TextDecoder().decode(all(message, number)[0]);
}

function plainTensor(tensor) {
  const type = TYPES[all(tensor, TENSOR.type)[0]];
  const { buffer } = Uint8Array.from(all(tensor, TENSOR.data)[0] ?? []);
  return { type, data: new ARRAYS[type](buffer), dims: all(tensor, TENSOR.dims) };
}

function size(parts) {
  return parts.reduce((sum, part) => sum + part.length, 0);
}

function join(parts) {
  const joined = new Uint8Array(size(parts));
  let end = 0;
  for (const part of parts) {
    joined.set(part, end);
    end += part.length;
  }
  return joined;
}
