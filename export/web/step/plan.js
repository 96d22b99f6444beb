// A step file's graph as a list of stages, which `step/program.js` runs in turn.
//
// onnxruntime-web has no kernel for `MatMulNBits`: it dequantizes the whole matrix in every call,
// which takes ten times as long as a float32 matmul. So the quantized matmuls are stages of their
// own, for `step/matmul.js`, and onnxruntime gets the operators between them. A plan is plain data,
// which can be sent to a worker.

import { join } from "../bytes.js";
import { graphOf, initializers, valueNames } from "../model-file.js";
import { all, ATTRIBUTE, ELEMENT_TYPES, fields, GRAPH, MODEL, NODE } from "../protobuf.js";
import { text, texts } from "../protobuf.js";
import { STRIDE } from "./matmul-kernel.js";

/** `setup` runs once: it has the nodes that read only weights. `stages` run in each call. */
export function planOf(bytes) {
  const graph = graphOf(bytes);
  const weights = [];
  const nodes = readNodes(graph, weights);
  const stored = new Map(weights.map((weight) => [weight.name, weight]));
  const constants = new Set(stored.keys());
  for (const name of valueNames(graph, GRAPH.input)) constants.delete(name);
  const [once, eachCall] = [[], []];
  for (const node of nodes) {
    const isConstant = !node.branches && named(node.inputs).every((name) => constants.has(name));
    if (isConstant) node.outputs.forEach((name) => constants.add(name));
    (isConstant ? once : eachCall).push(node);
  }

  for (const { operator, attributes, inputs, outputs } of once) {
    if (operator === "Transpose" && !attributes.size && stored.has(inputs[0])) {
      stored.set(outputs[0], { ...stored.get(inputs[0]), isTransposed: true });
    }
  }

  const needed = new Set(valueNames(graph, GRAPH.output));
  const stages = stagesOf(eachCall, needed, stored);
  const versions = fields(bytes).filter((x) => [MODEL.version, MODEL.opset].includes(x.number));
  return {
    versions: join(versions.map(({ whole }) => whole)),
    weights,
    setup: stagesOf(once, needed, stored),
    stages,
  };
}

/** It adds the graph's initializers to `weights`, and those of its branches. */
function readNodes(graph, weights) {
  weights.push(...initializers(graph));
  return all(graph, GRAPH.node).map((message) => {
    const node = fields(message);
    const attributes = new Map(
      all(node, NODE.attribute).map((x) => [text(fields(x), ATTRIBUTE.name), fields(x)]),
    );
    const branch = (name) => {
      const inner = fields(all(attributes.get(name), ATTRIBUTE.graph)[0]);
      return { nodes: readNodes(inner, weights), outputs: valueNames(inner, GRAPH.output) };
    };
    const operator = text(node, NODE.operator);
    const defining = [NODE.operator, NODE.attribute, NODE.domain];
    return {
      operator,
      attributes,
      name: text(node, NODE.name),
      inputs: texts(node, NODE.input),
      outputs: texts(node, NODE.output),
      definition: join(node.filter((x) => defining.includes(x.number)).map(({ whole }) => whole)),
      branches: operator === "If" ? ["else_branch", "then_branch"].map(branch) : null,
    };
  });
}

/**
 * `needed` holds the values that are read after these nodes, and gets those that they read.
 * Each stage has `inputs`, `outputs`, and the values that no later one reads, as `spent`.
 */
function stagesOf(nodes, needed, stored) {
  const groups = [];
  for (const node of nodes) {
    const matmul = blocksStage(node, stored) ?? columnsStage(node, stored);
    if (matmul) groups.push(matmul);
    else if (node.branches) groups.push(node);
    else if (castsToInt32(node)) groups.push({ nodes: [node], narrows: true });
    else if (groups.at(-1)?.nodes && !groups.at(-1).narrows) groups.at(-1).nodes.push(node);
    else groups.push({ nodes: [node] });
  }
  const stages = [];
  for (const group of groups.reverse()) {
    let stage = group;
    if (group.nodes) stage = { ...group, ...operatorStage(group.nodes, needed) };
    if (group.branches) stage = branchingStage(group, needed, stored);
    if (!stage.outputs.length) continue;
    const spent = named(stage.inputs).filter((name) => !needed.has(name));
    spent.forEach((name) => needed.add(name));
    stages.unshift({ ...stage, spent });
  }
  return stages;
}

function operatorStage(nodes, needed) {
  const written = named(nodes.flatMap((node) => node.outputs));
  return {
    nodes: nodes.map(({ name, inputs, outputs, definition }) => ({
      name,
      inputs,
      outputs,
      definition,
    })),
    inputs: named(nodes.flatMap((node) => node.inputs)).filter((name) => !written.includes(name)),
    outputs: written.filter((name) => needed.has(name)),
  };
}

/** Its first input says which branch runs. The others are all that the branches read. */
function branchingStage(node, needed, stored) {
  const branches = node.branches.map(({ nodes, outputs }) => ({
    stages: stagesOf(nodes, new Set([...needed, ...outputs]), stored),
    outputs,
  }));
  const read = branches.flatMap(({ stages }) => stages.flatMap((stage) => stage.inputs));
  return { branches, inputs: named([...node.inputs, ...read]), outputs: node.outputs };
}

function castsToInt32({ operator, attributes }) {
  return operator === "Cast" && integerOf(attributes, "to") === ELEMENT_TYPES.int32;
}

function integerOf(attributes, name) {
  return attributes.has(name) && all(attributes.get(name), ATTRIBUTE.integer)[0];
}

/** For a `MatMulNBits` that our kernel takes. Any other is left to onnxruntime. */
function blocksStage({ operator, attributes, inputs, outputs }, stored) {
  if (operator !== "MatMulNBits") return null;
  const integer = (name) => integerOf(attributes, name);
  const [, , scales, zeroPoints, groups] = inputs;
  const bits = integer("bits") || 4;
  const suits =
    [4, 8].includes(bits) &&
    stored.get(scales)?.type === ELEMENT_TYPES.float32 &&
    (!zeroPoints || stored.get(zeroPoints)?.type === ELEMENT_TYPES.uint8) &&
    !groups;
  if (!suits) return null;
  const matmul = {
    bits,
    depth: integer("K"),
    columns: integer("N"),
    blockSize: integer("block_size"),
    // At level 4 onnxruntime rounds the other operand to eight bits, and so must we to agree.
    inputBits: integer("accuracy_level") === 4 ? 8 : 16,
    hasZeroPoints: Boolean(zeroPoints),
  };
  return { matmul, inputs, outputs };
}

/** The same for a `MatMulIntegerToFloat`. A tied table is read as it lies, and not transposed. */
function columnsStage({ operator, inputs, outputs }, stored) {
  if (operator !== "MatMulIntegerToFloat" || inputs.length !== 5) return null;
  const [weights, scales, middle] = [1, 3, 4].map((place) => stored.get(inputs[place]));
  if (weights?.type !== ELEMENT_TYPES.int8 || middle?.type !== ELEMENT_TYPES.uint8) return null;
  const [depth, columns] = weights.isTransposed ? weights.dims.toReversed() : weights.dims;
  if (depth % STRIDE || scales?.dims[0] !== columns) return null;
  return {
    matmul: { bits: 8, depth, columns, blockSize: depth, isSigned: true },
    liesByColumn: Boolean(weights.isTransposed),
    inputs: inputs.with(1, weights.name),
    outputs,
  };
}

/** Each name once. An empty one stands for an input or an output that is left out. */
function named(names) {
  return [...new Set(names)].filter(Boolean);
}
