// The sides of `everyday.py` that run in Node. `processes.py` says how they are called.

import { createRequire } from "node:module";
import { createInterface } from "node:readline";

const SIDES = {
  async node({ task, path, method, options }) {
    const { load } = await import("../export/web/index.js");
    const model = await load(path);
    return async (inputs) => {
      const results = [];
      for (const input of inputs) {
        results.push(await model[method](...(task === "answer" ? input : [input]), options));
      }
      return results;
    };
  },

  async transformers_js({ path, work, threads }) {
    const { pipeline } = createRequire(`${work}/`)("@huggingface/transformers");
    const options = { session_options: threads ? { intraOpNumThreads: threads } : {} };
    const extract = await pipeline("feature-extraction", path, options);
    return async (texts) => (await extract(texts, { pooling: "mean", normalize: true })).tolist();
  },
};

const lines = createInterface({ input: process.stdin })[Symbol.asyncIterator]();
const run = await SIDES[process.argv[2]](JSON.parse((await lines.next()).value));
for await (const line of lines) {
  const results = await run(JSON.parse(line));
  console.log(JSON.stringify(results.map((x) => (typeof x === "string" ? x : ""))));
}
