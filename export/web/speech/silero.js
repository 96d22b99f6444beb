// Silero's voice detector, as in `inputs/silero.py`. The package vad-web brings it as an ONNX file.

import { createSession } from "../session.js";
import { checkedSource, readAll } from "../sources.js";
import { tensor } from "../tensors.js";
import { clamped } from "./frames.js";

export const [RATE, FRAME] = [16_000, 512];
const MODEL = "@ricky0123/vad-web/dist/silero_vad_v6.onnx";
const [CONTEXT, STATE] = [64, 128]; // The earlier samples that it reads with a frame, and its state's width.

// It is recurrent, so each row of a batch is a stretch of frames, after some that warm it up.
const [STRETCH, WARM_UP] = [100, 20];

/** Its session, by the options of `load`. */
export async function openVoiceModel({ voiceModel, signal, createSession: create = createSession }) {
  let bytes;
  try {
    bytes = await readAll(checkedSource(voiceModel ?? import.meta.resolve(MODEL), "voiceModel"), signal);
  } catch (cause) {
    signal?.throwIfAborted();
    throw new Error(
      `The model that finds speech could not be read (${cause.message}). If a bundler has moved ` +
        `${MODEL}, give that file as the option voiceModel.`,
      { cause },
    );
  }
  return create(bytes, signal, []);
}

/** For each frame, the probability that it holds speech. `run(feeds)` runs that session. */
export async function speechChances(frames, run) {
  const samples = new Float32Array(CONTEXT + frames.length * FRAME);
  frames.forEach((frame, index) => samples.set(frame.map((x) => clamped(x, -1, 1)), CONTEXT + index * FRAME));
  const [rows, width] = [Math.ceil(Math.max(frames.length - WARM_UP, 1) / STRETCH), CONTEXT + FRAME];
  const chances = Array(frames.length).fill(0);
  let state = { type: "float32", data: new Float32Array(2 * rows * STATE), dims: [2, rows, STATE] };
  for (let step = 0; step < Math.min(WARM_UP + STRETCH, frames.length); step++) {
    const places = Array.from({ length: rows }, (_, row) => row * STRETCH + step);
    const input = { type: "float32", data: new Float32Array(rows * width), dims: [rows, width] };
    places.forEach((place, row) => input.data.set(samples.subarray(place * FRAME, place * FRAME + width), row * width));
    const { output, stateN } = await run({ input, state, sr: tensor("int64", [RATE], []) });
    state = { ...state, data: stateN.data };
    places.forEach((place, row) => {
      if (place < frames.length && (step >= WARM_UP || !row)) chances[place] = output.data[row];
    });
  }
  return chances;
}
