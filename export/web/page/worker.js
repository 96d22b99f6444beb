// The other end of worker-session.js. It opens one graph, and then runs it for each request.

import { Runtime } from "../step/runtime.js";
import { InPlaceSession } from "../step/sessions.js";

const PREPARING = "Preparing the model…";

let ort;
let session;

const ACTIONS = { open, openStepFile, run, step: (request) => session.step(request).slice() };

self.onmessage = async ({ data: { action, request } }) => {
  if (action === "forget") return session?.forget(request); // Nothing waits for this.
  try {
    postMessage({ outputs: await ACTIONS[action](request) });
  } catch (error) {
    postMessage({ error: error.message ?? `onnxruntime failed with code ${error}.` });
  }
};

async function open({ graph, externalData, runtime }) {
  await downloading(async () => {
    ort = await import(runtime.api);
    ort.env.wasm.wasmBinary = await download(runtime.wasm);
  });
  const bytes = new Uint8Array(await graph.arrayBuffer());
  session = await ort.InferenceSession.create(bytes, { logSeverityLevel: 4, externalData });
}

async function openStepFile({ file, runtime: { mjs, wasm } }) {
  const runtime = await downloading(async () => {
    return Runtime.start({ mjs, wasm: new Uint8Array(await download(wasm)), threads: 1 });
  });
  const onShare = (share) => postMessage({ progress: PREPARING, share });
  session = await InPlaceSession.open(runtime, file, undefined, onShare);
}

async function downloading(getRuntime) {
  postMessage({ progress: "Downloading the runtime…" });
  try {
    const runtime = await getRuntime();
    postMessage({ progress: PREPARING });
    return runtime;
  } catch (error) {
    // A failed connection is a TypeError, whose own words name no cause.
    const cause = error instanceof TypeError ? "check the connection" : error.message;
    throw new Error(`The runtime could not be downloaded (${cause}).`);
  }
}

async function download(url) {
  const response = await fetch(url);
  if (!response.ok) throw new Error(`status ${response.status}`);
  const size = Number(response.headers.get("Content-Length"));
  let done = 0;
  const counter = new TransformStream({
    transform(chunk, controller) {
      done += chunk.length;
      // The size may be missing, or be that of a compressed file.
      const share = done <= size ? done / size : undefined;
      postMessage({ progress: "Downloading the runtime…", share });
      controller.enqueue(chunk);
    },
  });
  return new Response(response.body.pipeThrough(counter)).arrayBuffer();
}

async function run(feeds) {
  const tensors = Object.entries(feeds).map(([name, { type, data, dims }]) => [
    name,
    new ort.Tensor(type, data, dims),
  ]);
  const outputs = Object.entries(await session.run(Object.fromEntries(tensors)));
  return Object.fromEntries(
    outputs.map(([name, { type, data, dims }]) => [name, { type, data, dims }]),
  );
}
