// onnxruntime-web's WebAssembly module, called through its C functions.
//
// Its JavaScript API copies every input into the module's heap and every output back, which for a
// KV cache is all of it, twice for each token. Here a tensor is a place in the heap, and stays.

import { ELEMENT_TYPES } from "../protobuf.js";
import { fetched, readAll } from "../sources.js";

const POINTER_BYTES = 4;
const [LOG_FATAL_ONLY, ON_CPU, NO_OPTIMIZATION, SEQUENTIAL] = [4, 1, 0, 0];

export class Runtime {
  #module;

  /** `mjs` is the URL of the module's script, and `wasm` a source of its code. */
  static async start({ mjs, wasm, threads }) {
    const { default: create } = await import(/* webpackIgnore: true */ /* @vite-ignore */ mjs);
    const code = await compile(wasm);
    let memory;
    const module = await new Promise((resolve, reject) => {
      // The module shows its memory only here, and our matmul needs to share it.
      const instantiateWasm = (imports, done) => {
        const values = Object.values(imports).flatMap(Object.values);
        memory = values.find((value) => value instanceof WebAssembly.Memory);
        WebAssembly.instantiate(code, imports).then((instance) => done(instance, code), reject);
      };
      create({ numThreads: threads, instantiateWasm }).then(resolve, reject);
    });
    const runtime = new Runtime(module, memory);
    if (module._OrtInit(threads, LOG_FATAL_ONLY)) runtime.#fail();
    return runtime;
  }

  constructor(module, memory) {
    this.#module = module;
    this.memory = memory;
  }

  allocate(size) {
    const pointer = size < 2 ** 32 ? this.#module._malloc(Math.max(size, 1)) : 0;
    if (!pointer) {
      throw new Error(
        `WebAssembly has no room for ${Math.ceil(size / 1e6)} MB more. It holds at most 4 GB. ` +
          "Use a quantized model, fewer beams or a shorter text.",
      );
    }
    return pointer;
  }

  free(pointer) {
    this.#module._free(pointer);
  }

  /** A typed array over a part of the heap. */
  view(Type, pointer, length) {
    return new Type(this.memory.buffer, pointer, length);
  }

  /** A pointer to a copy of these bytes. */
  store(bytes) {
    const pointer = this.allocate(bytes.length);
    this.view(Uint8Array, pointer, bytes.length).set(bytes);
    return pointer;
  }

  /** A pointer to a C string. */
  storeText(text) {
    return this.store(new TextEncoder().encode(`${text}\0`));
  }

  /** A tensor over bytes that stay the caller's. */
  wrap(type, dims, pointer, size) {
    const handle = this.#withWords(dims, (shape) =>
      this.#module._OrtCreateTensor(type, pointer, size, shape, dims.length, ON_CPU),
    );
    return { handle: handle || this.#fail(), type, dims, pointer };
  }

  /** A tensor that owns its bytes, which are not set yet. */
  createTensor(type, dims, size) {
    return { ...this.wrap(type, dims, this.allocate(size), size), isOwner: true };
  }

  /** A copy of a plain `{type, data, dims}`. */
  storeTensor({ type, data, dims }) {
    const tensor = this.createTensor(ELEMENT_TYPES[type], dims, data.byteLength);
    this.view(data.constructor, tensor.pointer, data.length).set(data);
    return tensor;
  }

  releaseTensor({ handle, pointer, isOwner }) {
    this.#module._OrtReleaseTensor(handle);
    if (isOwner) this.free(pointer);
  }

  createSession(model) {
    const module = this.#module;
    const options = module._OrtCreateSessionOptions(
      ...[NO_OPTIMIZATION, false, false, SEQUENTIAL], // With no arena and no memory pattern.
      ...[false, 0, 0, LOG_FATAL_ONLY, 0, 0], // With no profile, and no file of the model.
    );
    const pointer = this.store(model);
    const session = module._OrtCreateSession(pointer, model.length, options);
    this.free(pointer);
    module._OrtReleaseSessionOptions(options);
    return session || this.#fail();
  }

  releaseSession(session) {
    this.#module._OrtReleaseSession(session);
  }

  /** The outputs. Those of `targets` that are tensors are written in place. Names are pointers. */
  run(session, inputNames, inputs, outputNames, targets) {
    const handles = (tensors) => tensors.map((tensor) => tensor?.handle ?? 0);
    const words = [...inputNames, ...handles(inputs), ...outputNames, ...handles(targets)];
    const found = this.#withWords(words, (start) => {
      const at = (index) => start + index * POINTER_BYTES;
      const [given, wanted] = [inputs.length, targets.length];
      const results = at(2 * given + wanted);
      const fetched = [at(2 * given), wanted, results];
      if (this.#module._OrtRun(session, start, at(given), given, ...fetched, 0)) this.#fail();
      return [...this.view(Uint32Array, results, wanted)];
    });
    return found.map((handle, index) => targets[index] ?? this.#described(handle));
  }

  #described(handle) {
    const [type, pointer, shape, rank] = this.#results(4, (...places) => {
      if (this.#module._OrtGetTensorData(handle, ...places)) this.#fail();
    });
    const dims = [...this.view(Uint32Array, shape, rank)];
    this.#module._OrtFree(shape);
    return { handle, type, dims, pointer };
  }

  /** The words that `call` writes to the places that it is given. */
  #results(count, call) {
    const zeros = Array(count).fill(0);
    return this.#withWords(zeros, (start) => {
      call(...zeros.map((_, index) => start + index * POINTER_BYTES));
      return [...this.view(Uint32Array, start, count)];
    });
  }

  /** Calls `use` with a pointer to these words on the module's stack. */
  #withWords(words, use) {
    const stack = this.#module.stackSave();
    try {
      const start = this.#module.stackAlloc(words.length * POINTER_BYTES);
      this.view(Uint32Array, start, words.length).set(words);
      return use(start);
    } finally {
      this.#module.stackRestore(stack);
    }
  }

  #fail() {
    const [, message] = this.#results(2, this.#module._OrtGetLastError);
    throw new Error(`onnxruntime failed: ${this.#module.UTF8ToString(message)}`);
  }
}

/** From the network it is compiled as it comes, which spares two copies of it. */
async function compile(source) {
  if (!(typeof source === "string" && /^https?:/.test(source))) {
    return WebAssembly.compile(await readAll(source));
  }
  const response = await fetched(source);
  if (response.headers.get("Content-Type") === "application/wasm") {
    return WebAssembly.compileStreaming(response);
  }
  return WebAssembly.compile(await response.arrayBuffer());
}
