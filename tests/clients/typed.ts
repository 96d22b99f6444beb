// A user's program. It must compile against the packed package, with each marked line refused.

import * as kx from "keras-xformer-web";

export async function use(bytes: Uint8Array, signal: AbortSignal): Promise<unknown> {
  const translator = await kx.Translator.open(bytes);
  const text: string = await translator.translate("a", { num_beams: 4 });
  const ids: number[] = new kx.Tokenizer("{}").encode(text);
  // @ts-expect-error: A translator has no such option.
  await translator.translate("a", { stream: true });

  const model = await kx.load("m.onnx", { signal, data: new Blob([]) });
  // @ts-expect-error: The task is not known yet.
  await model.tag("a");
  switch (model.task) {
    case "translate":
      return ids;
    case "generate":
      for await (const piece of model.chat("a", { stream: true, signal })) piece.trim();
      return (await model.generate("a", { stop: ["."], speculate: false })).trim();
    case "tag":
      return (await model.tag(text)).map(({ start, end }) => text.slice(start, end));
    case "classify":
      // @ts-expect-error: A pair has two texts.
      await model.classify(["a", "b", "c"]);
      return (await model.classify(["a", "b"], { top_k: 2 }))[0].label;
    case "embed":
      return [(await model.embed("a")).buffer, (await model.rank("a", ["b"]))[0].index];
    case "regress":
      return (await model.estimate("a")).toFixed();
    case "answer":
      return (await model.answer("a", "b", { no_answer: true })).start;
    case "fill":
      return (await model.fill("[MASK]"))[0][0].score;
    default:
      return model satisfies never;
  }
}
