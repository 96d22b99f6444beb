// The controls of index.html.

import { env } from "onnxruntime-web";

import { Translator } from "./translator.js";

env.wasm.proxy = true; // The model runs in a worker, so that the page does not freeze.

const $ = (id) => document.getElementById(id);
let translator = null;

/** Runs one job at a time, and shows the message that it returns or throws. */
async function work(doing, job) {
  if ($("controls").disabled) return;
  const focused = document.activeElement;
  $("controls").disabled = true;
  $("translation").textContent = "";
  report(doing);
  try {
    report(await job());
  } catch (error) {
    report(error.message, "error");
  }
  $("translate").disabled = !translator;
  $("controls").disabled = false;
  focused.focus();
}

function report(message, kind = "") {
  $("status").textContent = message;
  $("status").className = kind;
}

function open(file) {
  if (!file) return;
  work(`Opening ${file.name}…`, async () => {
    await translator?.close();
    translator = null;
    translator = await Translator.open(new Uint8Array(await file.arrayBuffer()));
    return `${file.name} is ready.`;
  });
}

async function translate() {
  const options = $("beams").value ? { num_beams: $("beams").valueAsNumber } : {};
  await translator.translate("", options); // Checks the options before any line is blamed.
  const start = performance.now();
  for (const [index, line] of $("source").value.split("\n").entries()) {
    const translation = await translator.translate(line, options).catch((error) => {
      throw new Error(`Line ${index + 1}: ${error.message}`);
    });
    $("translation").append(index ? "\n" : "", translation);
  }
  return `Translated in ${((performance.now() - start) / 1000).toFixed(2)} s.`;
}

$("file").addEventListener("change", () => open($("file").files[0]));
$("form").addEventListener("submit", (event) => {
  event.preventDefault();
  work("Translating…", translate);
});
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  const { files } = event.dataTransfer;
  if (!files.length) return; // Dragged text goes where it is dropped.
  event.preventDefault();
  if ($("controls").disabled) return;
  $("file").files = files;
  open(files[0]);
});

$("controls").disabled = false;
report("Choose a model.");
