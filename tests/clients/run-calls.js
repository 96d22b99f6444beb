// Makes the calls of web_calls.py, in Node or a browser. The tests copy it beside the package.

import { load } from "./index.js";

/** Each call's result, or its `{error}`. `read` gives a model's file by its name. */
export async function runCalls(calls, read, openOptions) {
  const models = new Map();
  const results = [];
  for (const [name, method, inputs, options] of calls) {
    if (!models.has(name)) models.set(name, await load(await read(name), openOptions));
    // Without it, a translation that is cut is logged.
    if (method === "translate") options.onFinish = () => {};
    try {
      results.push(await plain(await models.get(name)[method](...inputs, options)));
    } catch (error) {
      results.push({ error: error.message });
    }
  }
  for (const model of models.values()) await model.close();
  return results;
}

async function plain(result) {
  if (!result[Symbol.asyncIterator]) return ArrayBuffer.isView(result) ? [...result] : result;
  const pieces = []; // Where one ends depends on how many tokens a run gives.
  for await (const piece of result) pieces.push(piece);
  return { text: pieces.join(""), came_in_pieces: pieces.length > 1 };
}
