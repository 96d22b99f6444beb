// How a picture is shown with its labels, and a recording with its transcript.

import { element } from "./dom.js";
import { addNotice, addResult, CUT, labelRows, temporaryUrl } from "./results.js";

const LANGUAGE_NAMES = new Intl.DisplayNames("en", { type: "language" });

export function addPicture(file, { labels }) {
  const picture = element("img", { src: temporaryUrl(file), alt: file.name });
  picture.onerror = () => picture.remove(); // A server reads formats that a browser cannot show.
  addResult(picture, element("div", {}, ...labelRows(labels))).classList.add("picture");
}

export function addTranscript(file, { language, segments, finish_reason: reason }) {
  const player = element("audio", { src: temporaryUrl(file), controls: true, ariaLabel: file.name });
  const rows = segments.map((segment) => segmentRow(segment, player));
  player.ontimeupdate = () => {
    const isPlaying = ({ start, end }) => start <= player.currentTime && player.currentTime < end;
    rows.forEach((row, index) => row.classList.toggle("playing", isPlaying(segments[index])));
  };
  player.onerror = () => {
    player.remove();
    for (const row of rows) row.firstChild.disabled = true;
  };
  const heard = language ? [element("p", { className: "hint" }, `Language: ${languageName(language)}`)] : [];
  const box = addResult(player, ...heard, ...(rows.length ? rows : ["No speech was found."]));
  box.classList.add("transcript");
  box.dir = "ltr"; // Each segment's text has a direction of its own.
  if (reason === "length") addNotice(CUT);
}

function segmentRow({ start, end, text }, player) {
  const times = `${clock(start)}–${clock(end)}`;
  const button = element("button", { type: "button", ariaLabel: `Play from ${clock(start)}` }, times);
  button.onclick = () => {
    player.currentTime = start;
    player.play().catch(() => {}); // It rejects if it is paused before it begins.
  };
  return element("div", { className: "segment" }, button, element("span", { dir: "auto" }, text));
}

/** As in 0:07 or 1:02:03. */
export function clock(seconds) {
  const whole = Math.floor(seconds);
  const two = (number) => String(number).padStart(2, "0");
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  return `${hours ? `${hours}:${two(minutes)}` : minutes}:${two(whole % 60)}`;
}

/** Such as "German" for "de". A model's own code stays as it is. */
export function languageName(code) {
  try {
    return LANGUAGE_NAMES.of(code);
  } catch {
    return code;
  }
}
