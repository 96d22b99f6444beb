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
    case "classify-image":
      // @ts-expect-error: A string is never taken for a path or a URL.
      await model.classify("cat.jpg");
      await model.classify({ data: bytes, width: 2, height: 2 });
      await model.classify(new Image());
      return (await model.classify(new Blob([]), { top_k: 2 }))[0].label.trim();
    case "transcribe":
      await model.transcribe(new AudioBuffer({ length: 1, sampleRate: 8000 }));
      await model.transcribe([new Int16Array(), 8000], { num_beams: 2 });
      return (await model.transcribe(bytes, { language: model.languages[0] })).segments[0].start;
    default:
      return model satisfies never;
  }
}
