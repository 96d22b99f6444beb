// The parts of an ONNX file that onnxruntime-web does not show: metadata and optional inputs.

import { PbfReader, PbfWriter } from "pbf";

// Field numbers in onnx.proto.
const MODEL = { graph: 7, metadata: 14 };
const GRAPH = { initializer: 5, input: 11 };
const TENSOR = { type: 2, name: 8, data: 9 };
const ENTRY = { key: 1, value: 2 };
const INPUT = { name: 1 };

const FLOAT32 = 1; // An option is this or int64.
const WITH_LENGTH = 2; // The wire type of strings and messages.

/** The metadata, as a Map. */
export function readMetadata(bytes) {
  const entries = all(fields(bytes), MODEL.metadata).map(fields);
  return new Map(entries.map((entry) => [text(entry, ENTRY.key), text(entry, ENTRY.value)]));
}

/**
 * A copy of the model in which the options are required inputs, and their types and defaults.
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
    if (tensor && inputs.includes(text(tensor, TENSOR.name))) {
      defaults[text(tensor, TENSOR.name)] = scalar(tensor);
    } else {
      kept.push(field.whole);
    }
  }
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

function scalar(tensor) {
  const data = new PbfReader(all(tensor, TENSOR.data)[0]);
  return all(tensor, TENSOR.type)[0] === FLOAT32
    ? { type: "float32", value: data.readFloat() }
    : { type: "int64", value: data.readSFixed64() };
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
