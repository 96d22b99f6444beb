// A session in a worker of its own, so that the page stays responsive and a run can be stopped.

// A run cannot be interrupted. A stopped one gets this long to finish, and then its worker is ended.
const GRACE_MILLISECONDS = 1000;

export class WorkerSession {
  #graph; // A Blob, which the browser may keep out of memory.
  #worker = null;
  #idle = Promise.resolve(); // Settles once the worker has replied or has been ended.
  #becomeIdle = () => {};

  /** `onProgress(message, share)` is told how the loading goes. */
  static async open(graph, signal, onProgress) {
    const session = new WorkerSession();
    session.#graph = new Blob([graph]);
    await session.#start(signal, onProgress);
    return session;
  }

  /** One run at a time, not counting those that were stopped. */
  async run(feeds, signal) {
    await this.#idle;
    if (!this.#worker) await this.#start(signal);
    return this.#ask({ feeds }, signal);
  }

  release() {
    this.#worker?.terminate();
    this.#worker = null;
    this.#becomeIdle();
  }

  // Each start has a new worker, because onnxruntime never retries a failed download.
  async #start(signal, onProgress) {
    this.#worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
    const runtime = import.meta.resolve("onnxruntime-web"); // A worker has no import map.
    try {
      await this.#ask({ graph: this.#graph, runtime }, signal, onProgress);
    } catch (error) {
      this.release();
      throw error;
    }
  }

  #ask(request, signal, onProgress) {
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
      this.#worker.postMessage(request);
    });
  }
}
