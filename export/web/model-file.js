// The parts of an ONNX file that onnxruntime-web does not show: metadata and initializers.

import { byteCount, join } from "./bytes.js";
import { all, ELEMENT_TYPES, entries, fields, GRAPH, header } from "./protobuf.js";
import { MODEL, TENSOR, text, VALUE } from "./protobuf.js";
import { ARRAYS } from "./tensors.js";

const FORMAT_VERSION = 4;

/** The manifest and the tokenizer's definition, if this is a file that we can read. */
export function describe(bytes) {
  let metadata;
  try {
    metadata = entries(fields(bytes), MODEL.metadata);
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

export function graphOf(bytes) {
  return fields(all(fields(bytes), MODEL.graph)[0]);
}

/** The names of a graph's inputs or outputs, as `number` says. */
export function valueNames(graph, number) {
  return all(graph, number).map((value) => text(fields(value), VALUE.name));
}

/** A graph's initializers. Each has its `bytes`, or else their `place` in a data file. */
export function initializers(graph) {
  return all(graph, GRAPH.initializer).map(readTensor);
}

function readTensor(message) {
  const tensor = fields(message);
  const [type] = all(tensor, TENSOR.type);
  const described = { name: text(tensor, TENSOR.name), type, dims: all(tensor, TENSOR.dims) };
  const external = entries(tensor, TENSOR.externalData);
  if (!external.size) return { ...described, bytes: all(tensor, TENSOR.data)[0] ?? [] };
  const [offset, length] = ["offset", "length"].map((key) => Number(external.get(key) ?? 0));
  return { ...described, place: { location: external.get("location"), offset, length } };
}

/**
 * A copy of the model in which the optional inputs are required, and their default tensors.
 * An optional input is one that has an initializer, and onnxruntime-web refuses to feed those.
 */
export function requireOptions(bytes) {
  const graph = graphOf(bytes);
  const inputs = valueNames(graph, GRAPH.input);
  const defaults = {};
  const kept = [];
  for (const field of graph) {
    const tensor = field.number === GRAPH.initializer && readTensor(field.value);
    if (tensor && inputs.includes(tensor.name)) defaults[tensor.name] = plainTensor(tensor);
    else kept.push(field.whole);
  }
  if (kept.length === graph.length) return { model: bytes, defaults };
  return { model: withGraph(bytes, kept), defaults };
}

/** A copy of the model whose graph has these fields, each given as its bytes. */
export function withGraph(bytes, graph) {
  const others = fields(bytes).filter(({ number }) => number !== MODEL.graph);
  const parts = [...others.map(({ whole }) => whole), header(MODEL.graph, byteCount(graph))];
  return join([...parts, ...graph]);
}

function plainTensor({ type: code, dims, bytes }) {
  const type = Object.keys(ELEMENT_TYPES).find((name) => ELEMENT_TYPES[name] === code);
  return { type, data: new ARRAYS[type](Uint8Array.from(bytes).buffer), dims };
}
