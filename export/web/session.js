// The model's graph in onnxruntime, on the calling thread.

import { env, InferenceSession, Tensor } from "onnxruntime-web";

import { IS_NODE, nodeModule } from "./sources.js";
import { Runtime } from "./step/runtime.js";
import { InPlaceSession } from "./step/sessions.js";

const MODULE = "ort-wasm-simd-threaded";
const MAX_THREADS = 4;

let runtime; // A promise of the one that all step files share.

/**
 * Its `run` maps named tensors to named tensors, each a plain `{type, data, dims}`.
 * In place of `externalData`, native code can be given the `folder` of the data file.
 */
export async function createSession(graph, signal, externalData, folder) {
  const api = (await nativeApi()) ?? { InferenceSession, Tensor };
  const weights = folder
    ? { extra: { session: { model_external_initializers_file_folder_path: folder } } }
    : { externalData };
  const session = await api.InferenceSession.create(graph, { logSeverityLevel: 4, ...weights });
  let isOpen = true;
  return {
    async run(feeds, signal) {
      await nextTask();
      signal?.throwIfAborted();
      const tensors = Object.entries(feeds).map(([name, { type, data, dims }]) => [
        name,
        new api.Tensor(type, data, dims),
      ]);
      return session.run(Object.fromEntries(tensors)).catch((error) => {
        throw isOpen ? error : new Error("The model is closed.");
      });
    },
    release() {
      isOpen = false;
      return session.release();
    },
  };
}

/** In Node, the optional dependency that runs a graph in native code, if it can be loaded. */
export async function nativeApi() {
  return IS_NODE ? nodeModule("onnxruntime-node").catch(() => null) : null;
}

/** For a step file. `step/sessions.js` says what it has. */
export async function createStepSession(file, signal) {
  runtime ??= startRuntime().catch((cause) => {
    runtime = null;
    throw new Error(
      `onnxruntime-web's ${MODULE}.mjs and .wasm could not be loaded (${cause.message}). If a ` +
        "bundler has moved them, set its env.wasm.wasmPaths to the URL of their folder.",
      { cause },
    );
  });
  let session = await InPlaceSession.open(await runtime, file, signal);
  return {
    async step(request, signal) {
      await nextTask();
      signal?.throwIfAborted();
      if (!session) throw new Error("The model is closed.");
      return session.step(request);
    },
    forget: (cache) => session?.forget(cache),
    release() {
      session.release();
      session = null;
    },
  };
}

/** The URLs of the WebAssembly module's script and code, by onnxruntime-web's own settings. */
export function runtimeFiles() {
  const { wasmPaths: paths } = env.wasm;
  const absolute = (url) => new URL(url, globalThis.location?.href ?? import.meta.url).href;
  const find = (suffix) => {
    if (typeof paths === "string") return absolute(`${paths}${MODULE}.${suffix}`);
    if (paths?.[suffix]) return absolute(paths[suffix]);
    return new URL(`${MODULE}.${suffix}`, import.meta.resolve("onnxruntime-web")).href;
  };
  return {
    mjs: find("mjs"),
    wasm: env.wasm.wasmBinary ? new Uint8Array(env.wasm.wasmBinary) : find("wasm"),
  };
}

/** With as many threads as onnxruntime-web would take. They need a page that is isolated. */
async function startRuntime() {
  if (globalThis.crossOriginIsolated === false)
    return Runtime.start({ ...runtimeFiles(), threads: 1 });
  const cores =
    globalThis.navigator?.hardwareConcurrency ??
    globalThis.process?.getBuiltinModule?.("node:os").availableParallelism();
  const threads = env.wasm.numThreads || Math.min(MAX_THREADS, Math.ceil((cores ?? 1) / 2));
  return Runtime.start({ ...runtimeFiles(), threads });
}

/** A run blocks the thread, so events get their turn before each. A timer would be throttled. */
function nextTask() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  }).then(() => port1.close());
}
