// Runs a plan from `step/plan.js`. Its weights lie once in the heap, and each stage reads them there.

import { join } from "../bytes.js";
import { readDataFile } from "../data-file.js";
import { ELEMENT_TYPES, field, GRAPH, MODEL, NODE, typedValue, VALUE } from "../protobuf.js";
import { sizeOf } from "../tensors.js";
import { QuantizedMatmul } from "./matmul.js";

const [WEIGHTS, ZERO_POINTS] = [1, 3]; // Their places among the inputs of a matmul.

export class Program {
  #runtime;
  #plan;
  #constants = new Map(); // Weights, the defaults of optional inputs, and the setup's results.
  #sessions = new Map(); // By their model's bytes. All blocks of a network share the same few.
  #matmuls = new Map(); // By their shape.
  #runners = new Map(); // By stage.
  #pointers = []; // Of what else is to be freed.

  static async open(runtime, plan, dataFile, signal, onShare) {
    const program = new Program();
    [program.#runtime, program.#plan] = [runtime, plan];
    try {
      await program.#loadWeights(dataFile, signal, onShare);
      program.#runStages(plan.setup, new Map(), program.#constants, false);
    } catch (error) {
      program.release();
      throw error;
    }
    program.#plan = { ...plan, weights: [] };
    return program;
  }

  /**
   * Gives `read` a Map that holds the outputs, and returns its result.
   * `given` has tensors by name: the inputs, and those outputs that are to be written in place.
   */
  run(given, read) {
    const values = new Map();
    try {
      this.#runStages(this.#plan.stages, given, values, true);
      return read(values);
    } finally {
      for (const tensor of values.values()) this.#runtime.releaseTensor(tensor);
    }
  }

  release() {
    const runtime = this.#runtime;
    for (const { handle } of this.#sessions.values()) runtime.releaseSession(handle);
    for (const tensor of this.#constants.values()) runtime.releaseTensor(tensor);
    for (const pointer of this.#pointers) runtime.free(pointer);
  }

  async #loadWeights(dataFile, signal, onShare) {
    const runtime = this.#runtime;
    const data = dataFile && this.#kept(runtime.allocate(dataFile.size));
    const heap = () => runtime.view(Uint8Array, data, dataFile.size);
    if (dataFile) await readDataFile(dataFile, heap, signal, onShare);
    for (const { name, type, dims, bytes, place } of this.#plan.weights) {
      const size = (bytes ?? place).length;
      let pointer = bytes ? this.#kept(runtime.store(bytes)) : data + place.offset;
      if (pointer % 8)
        pointer = this.#kept(runtime.store(heap().slice(place.offset, place.offset + size)));
      this.#constants.set(name, runtime.wrap(type, dims, pointer, size));
    }
  }

  /** Adds the stages' outputs to `values`. If it `frees`, each goes once it is spent. */
  #runStages(stages, given, values, frees) {
    const find = (name) => given.get(name) ?? values.get(name) ?? this.#constants.get(name);
    for (const stage of stages) {
      const inputs = stage.inputs.map(find);
      let outputs;
      if (stage.branches) {
        const [condition] = this.#runtime.view(Uint8Array, inputs[0].pointer, 1);
        const branch = stage.branches[condition];
        this.#runStages(branch.stages, given, values, frees);
        outputs = branch.outputs.map(find);
        branch.outputs.forEach((name) => values.delete(name));
      } else {
        if (!this.#runners.has(stage)) this.#runners.set(stage, this.#runnerOf(stage, inputs));
        const targets = stage.outputs.map((name) => given.get(name));
        outputs = this.#runners.get(stage)(inputs, targets);
      }
      stage.outputs.forEach((name, index) => given.has(name) || values.set(name, outputs[index]));
      for (const name of frees ? stage.spent : []) {
        if (values.has(name)) this.#runtime.releaseTensor(values.get(name));
        values.delete(name);
      }
    }
  }

  /** It is made in the stage's first run, which shows the types of its inputs. */
  #runnerOf(stage, inputs) {
    if (stage.matmul) return this.#matmulRunner(stage, inputs);
    if (stage.narrows && inputs[0].type === ELEMENT_TYPES.int64) {
      return ([tensor]) => [this.#narrowed(tensor)];
    }
    const key = this.#modelOf(stage, inputs, false).join();
    if (!this.#sessions.has(key)) {
      const handle = this.#runtime.createSession(this.#modelOf(stage, inputs, true));
      const pointers = (names) =>
        names.map((name) => this.#kept(this.#runtime.storeText(localName(stage, name))));
      this.#sessions.set(key, {
        handle,
        reads: pointers(stage.inputs),
        writes: pointers(stage.outputs),
      });
    }
    const { handle, reads, writes } = this.#sessions.get(key);
    return (tensors, targets) => this.#runtime.run(handle, reads, tensors, writes, targets);
  }

  #matmulRunner({ matmul: shape, outputs, liesByColumn }, inputs) {
    const key = JSON.stringify(shape);
    if (!this.#matmuls.has(key)) this.#matmuls.set(key, new QuantizedMatmul(this.#runtime, shape));
    const matmul = this.#matmuls.get(key);
    if (shape.isSigned) {
      if (!liesByColumn) matmul.transpose(inputs[WEIGHTS]);
      return (tensors) => [matmul.runColumns(tensors)];
    }
    if (!shape.hasZeroPoints || shape.bits === 8) return (tensors) => [matmul.runBlocks(tensors)];
    const wide = matmul.widened(inputs[ZERO_POINTS]);
    this.#constants.set(`Zero points of ${outputs[0]}`, wide);
    return (tensors) => [matmul.runBlocks(tensors.with(ZERO_POINTS, wide))];
  }

  /**
   * A cast from int64 to int32. onnxruntime's `Cast` is one function of half a megabyte, and V8
   * takes seconds and up to 200 MB to optimize that, once it has run a few times.
   */
  #narrowed({ pointer, dims }) {
    const wide = this.#runtime.view(BigInt64Array, pointer, sizeOf(dims));
    return this.#runtime.storeTensor({ type: "int32", data: Int32Array.from(wide, Number), dims });
  }

  /** An ONNX file of a stage's nodes. Their own names only serve in error messages. */
  #modelOf(stage, inputs, namesNodes) {
    const name = (number, value) => field(number, localName(stage, value));
    const nodes = stage.nodes.map((node) =>
      field(GRAPH.node, [
        ...node.inputs.map((value) => name(NODE.input, value)),
        ...node.outputs.map((value) => name(NODE.output, value)),
        field(NODE.name, namesNodes ? node.name : ""),
        node.definition,
      ]),
    );
    const typed = stage.inputs.map((value, index) =>
      typedValue(GRAPH.input, localName(stage, value), inputs[index].type),
    );
    const outputs = stage.outputs.map((value) => field(GRAPH.output, [name(VALUE.name, value)]));
    const graph = field(MODEL.graph, [field(GRAPH.name, "stage"), ...nodes, ...typed, ...outputs]);
    return join([this.#plan.versions, graph]);
  }

  #kept(pointer) {
    this.#pointers.push(pointer);
    return pointer;
  }
}

/** A value's name by its place in the stage, so that stages of the same form are the same model. */
function localName({ inputs, nodes }, name) {
  return name && `value${[...inputs, ...nodes.flatMap((node) => node.outputs)].indexOf(name)}`;
}
