// The model's graph in onnxruntime-web, on the calling thread.

import { InferenceSession, Tensor } from "onnxruntime-web";

/** Its `run` maps named tensors to named tensors, each a plain `{type, data, dims}`. */
export async function createSession(graph) {
  const session = await InferenceSession.create(graph, { logSeverityLevel: 4 });
  return {
    async run(feeds, signal) {
      await nextTask();
      signal?.throwIfAborted();
      const tensors = Object.entries(feeds).map(([name, { type, data, dims }]) => [
        name,
        new Tensor(type, data, dims),
      ]);
      return session.run(Object.fromEntries(tensors));
    },
    release: () => session.release(),
  };
}

/** A run blocks the thread, so events get their turn before each. A timer would be throttled. */
function nextTask() {
  const { port1, port2 } = new MessageChannel();
  return new Promise((resolve) => {
    port1.onmessage = resolve;
    port2.postMessage(null);
  }).then(() => port1.close());
}
