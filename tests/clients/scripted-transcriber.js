// A transcriber whose search understands the made-up speech of sounds.py, and behaves as Whisper's.

import { createSession } from "./session.js";
import { Transcriber } from "./tasks/transcribe.js";

let voice; // One session for all models.

/** `spoil(words, search, timeId)` changes the words of a search, by its number. It may add ids. */
export async function scripted({ pieces, manifest, lengths }, spoil) {
  const end = pieces.indexOf("<end>");
  const decode = (ids) => ids.flatMap((id) => (id < end ? [pieces[id]] : [])).join(" ");
  const tokenizer = { decode, endIds: [end], padId: end };
  const timeId = (seconds) => manifest.first_timestamp_id + Math.floor(seconds / 0.02 + 0.25);
  const scalar = { type: "int64", data: [0n], dims: [] };
  const searches = [];
  const session = {
    release() {},
    run({ samples, timestamps, target_language_id: forced }) {
      const [isTimed, language] = [timestamps, forced].map(({ data }) => Number(data[0]));
      const own = heard(samples.data, lengths);
      const languageOf = (word) => manifest.languages[["rot", "Hund."].includes(word?.name) ? "de" : "en"];
      const detected = languageOf(own[0]);
      const wrong = own.filter((word) => manifest.translates && languageOf(word) !== (language || detected));
      for (const word of wrong) word.name = "?";
      const words = spoil(own, searches.length, timeId);
      searches.push({ seconds: samples.data.length / manifest.sample_rate, isTimed, language });
      const tokens = words.flatMap((word, index) => {
        if (typeof word === "number") return [word];
        const opens = isTimed && !(word.start - words[index - 1]?.end <= 0.3);
        const closes = isTimed && !(words[index + 1]?.start - word.end <= 0.3);
        const [from, to] = [timeId(Math.max(word.start - 0.4, 0)), timeId(word.end - 0.2)]; // Rough.
        return [...(opens ? [from] : []), pieces.indexOf(word.name), ...(closes ? [to] : [])];
      });
      const row = [...(detected ? [language || detected] : []), ...tokens, end];
      const score = -0.25 - wrong.length / (own.length || 1);
      return { sequences: { data: row.slice(0, manifest.max_length) }, scores: { data: [score] } };
    },
  };
  const model = new Transcriber(session, { timestamps: scalar, target_language_id: scalar }, manifest, tokenizer);
  await model._finishOpening({ createSession: async (bytes) => (voice ??= await createSession(bytes)) });
  return { model, searches };
}

/** A word is told by its length. One that is cut is a "?". */
function heard(samples, lengths) {
  const energy = (_, step) => samples.subarray(160 * step, 160 * (step + 1)).reduce((sum, x) => sum + x * x, 0);
  const steps = Array.from({ length: Math.floor(samples.length / 160) }, energy);
  const least = Math.max(...steps) / 9;
  const words = [];
  steps.forEach((value, step) => {
    if (value > least && !(steps[step - 1] > least)) words.push({ start: step / 100 });
    if (value > least) words.at(-1).end = (step + 1) / 100;
  });
  const nameOf = (seconds) => Object.keys(lengths).find((x) => Math.abs(lengths[x] - seconds) < 0.035);
  return words.map((word) => ({ ...word, name: nameOf(word.end - word.start) ?? "?" }));
}
