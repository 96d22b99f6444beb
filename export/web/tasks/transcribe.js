// Transcription: from a recording to its words, with their times.

import { checkFlag, checkOptions } from "../checks.js";
import { samplesOf } from "../media/recordings.js";
import { mean } from "../numbers.js";
import { framesIn } from "../speech/frames.js";
import { isChange, markNeighbours, mended } from "../speech/mending.js";
import { inMilliseconds, isOneSegment, segmentsOf, timedLike } from "../speech/segments.js";
import { openVoiceModel } from "../speech/silero.js";
import { windowsOf } from "../speech/windows.js";
import { asOneText } from "../speech/words.js";
import { SearchModel } from "./searching.js";

const OWN_OPTIONS = ["language", "sample_rate", "find_speech", "timestamps", "progress"];
const TIMESTAMP_SECONDS = 0.02; // From one timestamp token to the next.

export class Transcriber extends SearchModel {
  static task = "transcribe";
  #voice;
  #languages = this.manifest.languages ?? {};
  #hasTimes = this.manifest.first_timestamp_id != null;

  /** The codes that the option `language` takes. */
  get languages() {
    const codes = Object.keys(this.#languages).sort();
    return codes.length || !this.#hasTimes ? codes : ["en"];
  }

  async transcribe(recording, given = {}) {
    checkOptions(given, [...new Set([...this._optionNames, ...OWN_OPTIONS])]);
    const { timestamps = true, find_speech: findsSpeech = true, progress, signal } = given;
    checkFlag(timestamps, "timestamps");
    checkFlag(findsSpeech, "find_speech");
    const options = this._searchOptions({ ...given, timestamps: undefined });
    const mendsClips = !(given.max_new_tokens || options.min_new_tokens);
    const language = this.#languageCode(given.language);
    const samples = await samplesOf(recording, this.manifest.sample_rate, given.sample_rate);
    const duration = inMilliseconds(samples.length / this.manifest.sample_rate);

    // Unless a language is given, each window's is detected: told another, Whisper translates.
    const readIn = (code, window, isTimed) => this.#read(window, options, code, isTimed, signal);
    const read = async (window, expected, isTimed = this.#hasTimes) => {
      const reading = await readIn(language, window, isTimed);
      if (!expected || reading.language === expected) return reading;
      const other = await readIn(expected, window, isTimed);
      return (await isChange(reading, other)) ? reading : other;
    };
    const readings = [];
    const keep = async (reading) => {
      if (reading) readings.push(...(reading.isTimed || mendsClips ? await mended(reading, read) : [reading]));
    };
    let [done, latest, held] = [0, language, null]; // A reading is held until the next one's language is known.
    for await (const { window, isWhole } of this.#windows(samples, findsSpeech, signal)) {
      // A whole clip is read without times, which would change some of its words.
      const reading = await read(window, latest, this.#hasTimes && !isWhole);
      if (reading.spans.length) latest = reading.language;
      if (isWhole && this.#hasTimes && timestamps && !reading.isCut && !isOneSegment(window, reading.text)) {
        reading.spans = timedLike(reading.text, (await readIn(reading.language, window, true)).spans, window.length);
      }
      markNeighbours(held, reading);
      await keep(held);
      held = reading;
      progress?.(window.frames.at(-1).time - done, duration);
      done = window.frames.at(-1).time;
    }
    await keep(held);
    progress?.(duration - done, duration);
    const segments = readings.flatMap(({ window, spans }) => segmentsOf(window, spans));
    return {
      text: asOneText(readings.map(({ text }) => text)),
      language: mostSpoken(readings) ?? latest,
      segments: segments.map((segment) => ({ ...segment, end: Math.min(segment.end, duration) })),
      duration,
      score: readings.length ? mean(readings.map(({ score }) => score)) : 0,
      finish_reason: readings.some(({ isCut }) => isCut) ? "length" : "stop",
    };
  }

  async close() {
    const voice = this.#voice;
    this.#voice = null;
    await Promise.all([voice?.release(), super.close()]);
  }

  async _finishOpening(options) {
    this.#voice = await openVoiceModel(options);
  }

  _feeds(samples) {
    return { samples: { type: "float32", data: samples, dims: [1, samples.length] } };
  }

  #windows(samples, findsSpeech, signal) {
    const { sample_rate: sampleRate, window_seconds: windowSeconds, clip_seconds: learned } = this.manifest;
    const run = (feeds) => {
      if (!this.#voice) throw new Error("The model is closed.");
      return this.#voice.run(feeds, signal);
    };
    // A model from scratch may have learned any sounds, and not only speech.
    const sounds = this.#hasTimes ? "speech" : "tones";
    const clips = this.#hasTimes ? null : (learned ?? [windowSeconds, windowSeconds]);
    return windowsOf(samples, { sampleRate, run, hears: findsSpeech ? sounds : "all" }, windowSeconds, clips);
  }

  /** The one to transcribe in, or null to detect it. */
  #languageCode(given) {
    const [codes, wanted] = [this.languages, given || this.manifest.language];
    const detects = Object.keys(this.#languages).length > 0;
    if (!wanted) return detects ? null : (codes[0] ?? null);
    const [code] = String(wanted).toLowerCase().split(/[-_]/); // As in "en-US".
    if (codes.includes(code)) return code;
    if (!codes.length) throw new Error(`This model has no language codes, so language cannot be "${wanted}".`);
    throw new Error(`language must be one of the model's codes, but is "${wanted}". They are ${codes.join(", ")}.`);
  }

  /** A reading, as `mending.js` describes it, with its `window` and its `language`. */
  async #read(window, own, language, isTimed, signal) {
    const options = { ...own };
    if ("target_language_id" in options) options.target_language_id = this.#languages[language] ?? 0;
    if ("timestamps" in options) options.timestamps = Number(isTimed);
    const { outputs, tokens, length } = await this._search(window.samples, options, {}, signal);
    const { spans, rest } = this.#spans(tokens, window.length);
    const hasEnded = length !== null && tokens.length < this.manifest.max_length;
    return {
      window,
      spans,
      rest,
      isTimed,
      text: asOneText(spans.map(({ text }) => text)),
      language: language ?? this.languages.find((code) => this.#languages[code] === tokens[0]) ?? null,
      score: outputs.scores.data[0],
      isCut: tokens.length > 0 && !hasEnded,
    };
  }

  /** The texts between timestamp tokens, and as `rest` the frame of a last one that opens no text. */
  #spans(tokens, length) {
    const first = this.manifest.first_timestamp_id ?? Infinity;
    const spans = [];
    let [ids, start, rest] = [[], 0, undefined];
    for (const [index, token] of tokens.entries()) {
      if (token < first) {
        ids.push(token);
        rest = undefined;
        continue;
      }
      const frame = framesIn((token - first) * TIMESTAMP_SECONDS);
      spans.push({ text: this.tokenizer.decode(ids), start, stop: frame });
      [ids, start, rest] = [[], frame, tokens[index - 1] >= first ? frame : undefined];
    }
    spans.push({ text: this.tokenizer.decode(ids), start, stop: length });
    // What lies past the window's end was heard in its padding.
    return { spans: spans.filter((span) => span.text.trim() && span.start < length), rest };
  }
}

/** The language that has the most speech, if any has words. */
function mostSpoken(readings) {
  const frames = new Map();
  for (const { language, spans, window } of readings) {
    if (spans.length) frames.set(language, (frames.get(language) ?? 0) + window.spoken.length);
  }
  return [...frames].sort((a, b) => b[1] - a[1])[0]?.[0];
}
