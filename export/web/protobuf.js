// Reading and writing the messages of an ONNX file, without its schema's library.

import { join, varint } from "./bytes.js";

// Field numbers in onnx.proto.
export const MODEL = { version: 1, graph: 7, opset: 8, metadata: 14 };
export const GRAPH = { node: 1, name: 2, initializer: 5, input: 11, output: 12 };
export const NODE = { input: 1, output: 2, name: 3, operator: 4, attribute: 5, domain: 7 };
export const ATTRIBUTE = { name: 1, integer: 3, graph: 6, type: 20 };
export const TENSOR = { dims: 1, type: 2, name: 8, data: 9, externalData: 13 };
export const VALUE = { name: 1, type: 2 };
const TYPE = { tensor: 1 };
const TENSOR_TYPE = { element: 1 };
export const ENTRY = { key: 1, value: 2 };

export const ELEMENT_TYPES = { float32: 1, uint8: 2, int8: 3, int32: 6, int64: 7, bool: 9 };

const [VARINT, WITH_LENGTH] = [0, 2]; // Wire types.
const FIXED_SIZES = { 1: 8, 5: 4 };

/** A message's fields, each a `number` and a `value`. `whole` is a view of all its bytes. */
export function fields(bytes) {
  let place = 0;
  const readVarint = () => {
    let value = 0;
    for (let weight = 1; place < bytes.length; weight *= 128) {
      value += (bytes[place] & 127) * weight;
      if (bytes[place++] < 128) return value;
    }
    throw new Error("Not a whole number.");
  };
  const readBytes = (size) => bytes.subarray(place, (place += size));

  const found = [];
  while (place < bytes.length) {
    const start = place;
    const tag = readVarint();
    let value;
    if (tag % 8 === VARINT) value = readVarint();
    else value = readBytes(tag % 8 === WITH_LENGTH ? readVarint() : FIXED_SIZES[tag % 8]);
    if (tag < 8 || !(place <= bytes.length)) throw new Error("Not a whole message.");
    found.push({ number: tag >> 3, value, whole: bytes.subarray(start, place) });
  }
  return found;
}

export function all(message, number) {
  return message.filter((field) => field.number === number).map(({ value }) => value);
}

export function texts(message, number) {
  return all(message, number).map((value) => new TextDecoder().decode(value));
}

export function text(message, number) {
  return texts(message, number)[0] ?? "";
}

/** Entries of keys and values, as metadata has them. */
export function entries(message, number) {
  const pairs = all(message, number).map(fields);
  return new Map(pairs.map((pair) => [text(pair, ENTRY.key), text(pair, ENTRY.value)]));
}

/** What comes before a field's `size` bytes. */
export function header(number, size) {
  return [...varint(number * 8 + WITH_LENGTH), ...varint(size)];
}

/** The bytes of a field that holds an integer, a string, or an inner message's fields. */
export function field(number, value) {
  if (typeof value === "number") return [...varint(number * 8 + VARINT), ...varint(value)];
  const bytes = typeof value === "string" ? new TextEncoder().encode(value) : join(value);
  return join([header(number, bytes.length), bytes]);
}

/** The bytes of a graph's input or output, as `number` says: a tensor of any shape. */
export function typedValue(number, name, elementType) {
  const type = field(TYPE.tensor, [field(TENSOR_TYPE.element, elementType)]);
  return field(number, [field(VALUE.name, name), field(VALUE.type, [type])]);
}
