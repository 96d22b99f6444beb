// The other end of worker-session.js. It opens one graph, and then runs it for each request.

const WASM = "ort-wasm-simd-threaded.wasm";

let ort;
let session;

self.onmessage = async ({ data: request }) => {
  try {
    postMessage({ outputs: await (request.graph ? open(request) : run(request)) });
  } catch (error) {
    postMessage({ error: error.message ?? `onnxruntime failed with code ${error}.` });
  }
};

async function open({ graph, runtime }) {
  postMessage({ progress: "Downloading the runtime…" });
  try {
    ort = await import(runtime);
    ort.env.wasm.wasmBinary = await download(new URL(WASM, runtime));
  } catch (error) {
    throw new Error(`The runtime could not be downloaded (${error.message}).`);
  }
  postMessage({ progress: "Preparing the model…" });
  const bytes = new Uint8Array(await graph.arrayBuffer());
  session = await ort.InferenceSession.create(bytes, { logSeverityLevel: 4 });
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

async function run({ feeds }) {
  const tensors = Object.entries(feeds).map(([name, { type, data, dims }]) => [
    name,
    new ort.Tensor(type, data, dims),
  ]);
  const outputs = Object.entries(await session.run(Object.fromEntries(tensors)));
  return Object.fromEntries(outputs.map(([name, { type, data, dims }]) => [name, { type, data, dims }]));
}
