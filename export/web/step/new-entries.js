// Making a step file give only what it adds to the KV cache.
//
// onnxruntime's JavaScript APIs copy each output, and a step file's outputs hold the whole cache.

import { graphOf, valueNames, withGraph } from "../model-file.js";
import { ATTRIBUTE, ELEMENT_TYPES, field, GRAPH, NODE, typedValue } from "../protobuf.js";

export const POSITIONS = "new_positions";

const TOKEN_AXIS = 2;
const INTEGER_ATTRIBUTE = 2;

/** The output that takes the place of this one. */
export function newEntriesOf(present) {
  return `new.${present}`;
}

/** A copy of the model that gives each part of the cache only at the input `POSITIONS`. */
export function withNewEntries(bytes) {
  const graph = graphOf(bytes);
  const parts = valueNames(graph, GRAPH.output).filter((name) => name !== "logits");
  const axis = [
    field(ATTRIBUTE.name, "axis"),
    field(ATTRIBUTE.integer, TOKEN_AXIS),
    field(ATTRIBUTE.type, INTEGER_ATTRIBUTE),
  ];
  const gather = (name) =>
    field(GRAPH.node, [
      field(NODE.input, name),
      field(NODE.input, POSITIONS),
      field(NODE.output, newEntriesOf(name)),
      field(NODE.operator, "Gather"),
      field(NODE.attribute, axis),
    ]);
  const outputs = ["logits", ...parts.map(newEntriesOf)];
  return withGraph(bytes, [
    ...graph.filter(({ number }) => number !== GRAPH.output).map(({ whole }) => whole),
    ...parts.map(gather),
    typedValue(GRAPH.input, POSITIONS, ELEMENT_TYPES.int64),
    ...outputs.map((name) => typedValue(GRAPH.output, name, ELEMENT_TYPES.float32)),
  ]);
}
