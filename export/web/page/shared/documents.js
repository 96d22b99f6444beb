// Opening a document, and offering its translation as a download.

import { $, element } from "./dom.js";
import { addNotice, addResult, temporaryUrl } from "./results.js";
import { forPage } from "./wording.js";

export const FORMATS = {
  text: { name: "Plain text document", suffixes: [".txt", ".text"] },
  markdown: { name: "Markdown", suffixes: [".md", ".markdown", ".mdx"] },
  html: { name: "HTML", suffixes: [".html", ".htm", ".xhtml", ".ejs", ".erb", ".hbs", ".jsp", ".php"] },
  srt: { name: "SRT subtitles", suffixes: [".srt"] },
  vtt: { name: "WebVTT subtitles", suffixes: [".vtt"] },
  po: { name: "gettext PO", suffixes: [".po", ".pot"] },
};

let opened = null; // The file in the text area: its `name`, `text`, `bom`, and how it is `shown`.

/** Puts a file in the text area, and returns which of `formats` it has. */
export async function openDocument(file, formats) {
  const format = formatOf(file.name, formats);
  const whole = utf8(await file.arrayBuffer(), file.name);
  const bom = whole.startsWith("\ufeff") ? "\ufeff" : "";
  const text = whole.slice(bom.length);
  $("text").value = text;
  opened = { name: file.name, text, bom, shown: $("text").value };
  return format;
}

export const suffixesOf = (formats) => formats.flatMap((format) => FORMATS[format].suffixes);

function formatOf(name, formats) {
  const suits = (format) => FORMATS[format].suffixes.some((x) => name.toLowerCase().endsWith(x));
  const format = formats.find(suits);
  if (format) return format;
  const suffixes = suffixesOf(formats).join(", ");
  throw new Error(`${name} cannot be translated. A file's name must end in one of: ${suffixes}.`);
}

function utf8(bytes, name) {
  const problem = new Error(`${name} is not UTF-8 text. Save it as UTF-8, and open it again.`);
  let text;
  try {
    text = new TextDecoder("utf-8", { fatal: true, ignoreBOM: true }).decode(bytes);
  } catch {
    throw problem;
  }
  if (text.includes("\0")) throw problem; // UTF-16 without a BOM.
  return text;
}

export async function translateDocument({ model, text, format, signal, onFinish }) {
  // A text area changes line ends, so a file that was not edited is sent as it was read.
  const file = opened?.shown === text ? opened : null;
  const { text: translation, notices } = await model.translateDocument(file?.text ?? text, format, signal);
  const name = `translated-${file?.name ?? `document${FORMATS[format].suffixes[0]}`}`;
  // With this type, a browser that opens the link does not render it.
  const blob = new Blob([file?.bom ?? "", translation], { type: "application/octet-stream" });
  const link = { id: "download", href: temporaryUrl(blob), download: name };
  $("results").append(element("a", link, `Download ${name}`));
  for (const notice of notices) addNotice(forPage(notice));
  addResult(translation);
  if (notices.some((notice) => notice.includes("were cut"))) onFinish("length");
}
