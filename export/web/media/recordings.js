// A caller's recording as mono samples at a model's rate, as in `inputs/audio.py`.

import { InputError, kindOf } from "../checks.js";
import { count } from "../numbers.js";
import { fileBytes, isFile } from "./files.js";
import { resampled } from "./sample-rate.js";

const MAX_HOURS = 12;
const MAX_FILE_HOURS = 2; // A browser decodes a file whole, which takes 1.4 GB for an hour of stereo.
const SLACK_SECONDS = 0.5;
const [LOWEST_RATE, HIGHEST_RATE, MAX_CHANNELS] = [1000, 768_000, 64];
const LOUDEST_FLOAT = 16; // Floats beyond it are integers that were cast.
const BLOCK = 2 ** 16;
const METADATA_MILLISECONDS = 3000; // A phone, or a tab in the background, may never load it.

// How the files begin that hold their own sound. A browser would fetch what a playlist names.
const SIGNATURES = /^(RIFF|RF64|FORM|caff|fLaC|OggS|ID3|#!AMR|\x1aE\xdf\xa3|\xff[\xe0-\xfd]|....ftyp)/s;
const AS_SAMPLES = "its decoded samples, as a Float32Array with the option sample_rate";

/** `givenRate` is that of samples which come without one. */
export async function samplesOf(source, sampleRate, givenRate) {
  const { channels, rate } = channelsOf(isFile(source) ? await decoded(source, sampleRate) : source, givenRate);
  checkLength(channels[0].length / rate, MAX_HOURS);
  return resampled(mono(channels), rate, sampleRate);
}

async function decoded(file, sampleRate) {
  if (!globalThis.OfflineAudioContext) {
    throw new TypeError(`Only a browser's page can decode a recording's file. Here, give ${AS_SAMPLES}.`);
  }
  const blob = file instanceof Blob ? file : new Blob([file]);
  if (!blob.size) return [new Float32Array(), sampleRate];
  const start = String.fromCharCode(...(await fileBytes(blob.slice(0, 8), "The recording")));
  if (SIGNATURES.test(start)) checkLength(await declaredSeconds(blob), MAX_FILE_HOURS);
  const context = new OfflineAudioContext(1, 1, Math.max(sampleRate, 8000)); // Some have no lower rate.
  const { buffer } = await fileBytes(blob, "The recording");
  const sound = await context.decodeAudioData(buffer).catch((cause) => {
    throw new InputError("The recording is damaged, or in a format that this browser lacks.", { cause });
  });
  checkLength(sound.duration, MAX_FILE_HOURS);
  return sound;
}

/** What a player would show, or 0 if the file does not say. */
async function declaredSeconds(blob) {
  const player = Object.assign(new Audio(), { preload: "metadata" });
  const url = URL.createObjectURL(blob);
  await new Promise((resolve) => {
    player.onloadedmetadata = player.onerror = resolve;
    player.src = url;
    setTimeout(resolve, METADATA_MILLISECONDS);
  });
  const { duration } = player;
  player.removeAttribute("src");
  player.load();
  URL.revokeObjectURL(url);
  return Number.isFinite(duration) ? duration : 0;
}

function checkLength(seconds, hours) {
  if (seconds > hours * 3600 + SLACK_SECONDS) {
    throw new InputError(`The recording is longer than the limit of ${hours} hours. Split it.`);
  }
}

/** From an AudioBuffer, from samples, from an array of channels, or from either with its rate. */
function channelsOf(source, givenRate) {
  if (source?.getChannelData) {
    const length = source.numberOfChannels;
    const channels = Array.from({ length }, (_, index) => source.getChannelData(index));
    return { channels, rate: checkedRate(source.sampleRate) };
  }
  const isPair = Array.isArray(source) && source.length === 2 && typeof source[1] === "number";
  const [samples, rate] = isPair ? source : [source, givenRate];
  const channels = Array.isArray(samples) ? samples : [samples];
  const isSamples = (x) => /^(Float\d+|Int\d+)Array$/.test(x?.[Symbol.toStringTag]);
  if (!channels.length || !channels.every(isSamples)) {
    const file = globalThis.OfflineAudioContext ? "a Blob, a file's bytes, an AudioBuffer or " : "";
    throw new TypeError(`Give the recording as ${file}${AS_SAMPLES}, but it is ${kindOf(source)}.`);
  }
  if (channels.length > MAX_CHANNELS || channels.some(({ length }) => length !== channels[0].length)) {
    throw new InputError(`The recording may have up to ${MAX_CHANNELS} channels, of one length.`);
  }
  return { channels, rate: checkedRate(rate) };
}

function checkedRate(rate) {
  if (rate === undefined) {
    throw new InputError("The recording's samples do not say how many make a second. Give sample_rate.");
  }
  if (!(typeof rate === "number" && rate >= LOWEST_RATE && rate <= HIGHEST_RATE)) {
    const range = `from ${count(LOWEST_RATE)} to ${count(HIGHEST_RATE)}`;
    throw new InputError(`The recording has a sample rate of ${rate}, but it must be a number ${range}.`);
  }
  return Math.round(rate);
}

/** From -1 to 1: the mean of the channels or, where they cancel each other, the loudest. */
function mono(channels) {
  const scale = fullScale(channels);
  const energy = (values) => values.reduce((sum, value) => sum + value * value, 0);
  const result = new Float32Array(channels[0].length);
  for (let start = 0; start < result.length; start += BLOCK) {
    const mean = result.subarray(start, start + BLOCK);
    const parts = channels.map((x) => new Float32Array(x.subarray(start, start + BLOCK)).map((y) => y / scale));
    for (const part of parts) part.forEach((value, index) => (mean[index] += value / parts.length));
    const energies = parts.map(energy);
    const most = Math.max(...energies);
    if (energy(mean) * 4 * parts.length ** 2 < most) mean.set(parts[energies.indexOf(most)]);
  }
  return result;
}

/** The type may not show it: 16 bits are often held in 32, or in floats. */
function fullScale(channels) {
  const isFloat = channels[0][Symbol.toStringTag].startsWith("Float");
  const size = channels[0].BYTES_PER_ELEMENT;
  if (!isFloat && size <= 2) return 2 ** (8 * size - 1);
  const peakOf = (values) => values.reduce((most, value) => Math.max(most, Math.abs(value)), 0);
  const peak = Math.max(...channels.map(peakOf));
  if (!Number.isFinite(peak)) throw new InputError("The recording has samples that are NaN or infinite.");
  if (isFloat && peak <= LOUDEST_FLOAT) return 1;
  return 2 ** ([15, 23, 31].find((bits) => peak <= 2 ** bits) ?? 63);
}
