// A model of this package, in the form that view.js takes: as the server would describe and run it.

const STREAM = { stream: true, num_beams: 1 };

// For each task, what `/v1/predict` gives for one input.
const PREDICTIONS = {
  async translate(model, text, options) {
    const result = {};
    const onFinish = (reason) => (result.finish_reason = reason);
    result.text = await model.translate(text, { ...options, onFinish });
    return result;
  },
  tag: async (model, text, options) => ({ text, entities: await model.tag(text, options) }),
  classify: async (model, input, options) => ({ labels: await model.classify(input, options) }),
  embed: async (model, text, options) => ({ embedding: [...(await model.embed(text, options))] }),
  regress: async (model, input, options) => ({ value: await model.estimate(input, options) }),
  answer: (model, [question, context], options) => model.answer(question, context, options),
  fill: async (model, text, options) => ({ masks: await model.fill(text, options) }),
  "classify-image": async (model, file, options) => ({ labels: await model.classify(file, options) }),
  transcribe(model, file, options, onSeconds) {
    let done = 0;
    return model.transcribe(file, { ...options, progress: (x, total) => onSeconds?.((done += x), total) });
  },
};
const READS = { "classify-image": "image", transcribe: "audio" };

export function forView(model, id) {
  const { task, manifest } = model;
  return {
    id,
    task,
    reads: READS[task] ?? "text",
    spoken_languages: model.languages ?? [],
    chats: Boolean(model.chats),
    reranks: task === "classify" && Boolean(manifest.activation),
    pairs: task === "answer" || Boolean(manifest.pairs),
    predict(input, options, signal, onSeconds) {
      // Where the manifest leaves it open, a tab makes a line a pair.
      const isPair = manifest.pairs === null && input.includes("\t");
      return PREDICTIONS[task](model, isPair ? input.split("\t") : input, { ...options, signal }, onSeconds);
    },
    rank: (query, documents, signal) => model.rank(query, documents, { signal }),
    generate: (prompt, signal, onFinish) => model.generate(prompt, { ...STREAM, signal, onFinish }),
    async *chat(messages, signal, onFinish) {
      let thought = "";
      const options = { ...STREAM, signal, onFinish, onReasoning: (piece) => (thought += piece) };
      for await (const content of model.chat(messages, options)) {
        yield { content, reasoning_content: thought };
        thought = "";
      }
    },
  };
}
