// Translates its arguments, or else the lines of standard input, and prints one line for each.

import { parseArgs } from "node:util";

import { Translator } from "./tasks/translate.js";

const OPTIONS = "num_beams max_new_tokens length_penalty repetition_penalty no_repeat_ngram_size";
const FLAGS = OPTIONS.replaceAll("_", "-").split(" ");
const USAGE = [
  "Usage: node translate.mjs MODEL.onnx [TEXT ...]",
  ...FLAGS.map((flag) => `[--${flag} N]`),
].join(" ");

async function main() {
  const { values, positionals } = parseArgs({
    allowPositionals: true,
    options: {
      help: { type: "boolean", short: "h" },
      ...Object.fromEntries(FLAGS.map((flag) => [flag, { type: "string" }])),
    },
  });
  if (values.help) return console.log(USAGE);
  const [path, ...texts] = positionals;
  if (!path) throw new Error(USAGE);
  const options = Object.fromEntries(
    Object.entries(values).map(([flag, value]) => [flag.replaceAll("-", "_"), Number(value)]),
  );

  const translator = await Translator.open(path);
  await translator.translate("", options); // Checks the options before any text is blamed.
  let number = 0;
  for await (const text of texts.length ? texts : lines(process.stdin)) {
    number += 1;
    const name = `${texts.length ? "Text" : "Line"} ${number}`;
    const onFinish = (reason) => reason === "length" && console.error(`${name} was cut at its limit.`);
    const translation = await translator.translate(text, { ...options, onFinish }).catch((error) => {
      throw new Error(`${name}: ${error.message}`);
    });
    // Waiting for each write lets a closed pipe end the run.
    const lineBreak = translator.manifest.learned?.writes_lines ? "\\n" : " ";
    const line = `${translation.replace(/\r\n?|\n/g, lineBreak)}\n`;
    await new Promise((written) => process.stdout.write(line, written));
  }
}

/** Only "\n" ends a line. node:readline also ends one at a lone "\r", and hides bad UTF-8. */
async function* lines(stream) {
  let rest = "";
  for await (const chunk of ReadableStream.from(stream).pipeThrough(
    new TextDecoderStream("utf-8", { fatal: true }),
  )) {
    const parts = chunk.split("\n");
    parts[0] = rest + parts[0];
    rest = parts.pop();
    yield* parts.map((line) => line.replace(/\r$/, ""));
  }
  if (rest) yield rest;
}

function fail(error) {
  if (error.code === "EPIPE") process.exit(0);
  console.error(`Error: ${error.message.replaceAll("\n", " ")}`);
  process.exit(1);
}

process.stdout.on("error", fail);
await main().catch(fail);
