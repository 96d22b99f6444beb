// A session in a worker of its own, so that the page stays responsive and a run can be stopped.

import { runtimeFiles } from "../session.js";

// A run cannot be interrupted. A stopped one gets this long to finish, and then its worker is ended.
const GRACE_MILLISECONDS = 1000;

export class WorkerSession {
  #opening; // The worker's first message.
  #worker = null;
  #idle = Promise.resolve(); // Settles once the worker has replied or has been ended.
  #becomeIdle = () => {};

  /** For the option `createSession`. `onProgress(message, share)` is told how the loading goes. */
  static open(graph, signal, onProgress, externalData = []) {
    // The browser may keep a Blob out of memory.
    const blobs = externalData.map(({ path, data }) => ({ path, data: new Blob([data]) }));
    const request = { graph: new Blob([graph]), externalData: blobs };
    return WorkerSession.#opened({ action: "open", request }, signal, onProgress);
  }

  /** For the option `createStepSession`. The worker reads the weights, and keeps the KV cache. */
  static openStepFile(file, signal, onProgress) {
    return WorkerSession.#opened({ action: "openStepFile", request: { file } }, signal, onProgress);
  }

  static async #opened(opening, signal, onProgress) {
    const session = new WorkerSession();
    session.#opening = opening;
    await session.#start(signal, onProgress);
    return session;
  }

  run(feeds, signal) {
    return this.#inTurn({ action: "run", request: feeds }, signal);
  }

  step(request, signal) {
    return this.#inTurn({ action: "step", request }, signal);
  }

  forget(cache) {
    this.#worker?.postMessage({ action: "forget", request: cache });
  }

  release() {
    this.#worker?.terminate();
    this.#worker = null;
    this.#becomeIdle();
  }

  /** One run at a time, not counting those that were stopped. */
  async #inTurn(message, signal) {
    await this.#idle;
    if (!this.#worker) await this.#start(signal);
    return this.#ask(message, signal);
  }

  // Each start has a new worker, because onnxruntime never retries a failed download.
  async #start(signal, onProgress) {
    this.#worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
    // A worker has no import map.
    const runtime = { api: import.meta.resolve("onnxruntime-web"), ...runtimeFiles() };
    const { action, request } = this.#opening;
    try {
      await this.#ask({ action, request: { ...request, runtime } }, signal, onProgress);
    } catch (error) {
      this.release();
      throw error;
    }
  }

  #ask(message, signal, onProgress) {
    signal?.throwIfAborted();
    return new Promise((resolve, reject) => {
      let timer;
      const abandon = () => {
        timer = setTimeout(() => this.release(), GRACE_MILLISECONDS);
        reject(signal.reason);
      };
      signal?.addEventListener("abort", abandon);
      this.#idle = new Promise((becomeIdle) => (this.#becomeIdle = becomeIdle)).then(() => {
        clearTimeout(timer);
        signal?.removeEventListener("abort", abandon);
      });

      this.#worker.onmessage = ({ data }) => {
        if (data.progress) return onProgress?.(data.progress, data.share);
        this.#becomeIdle();
        if ("error" in data) reject(new Error(data.error));
        else resolve(data.outputs);
      };
      this.#worker.onerror = () => {
        this.release();
        reject(new Error("The page's worker failed. Check the connection."));
      };
      this.#worker.postMessage(message);
    });
  }
}
