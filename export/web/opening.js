// Choosing how a file is run, and opening its session.

import { externalData, findDataFile } from "./data-file.js";
import { mappedFile } from "./mapped-file.js";
import { graphOf, initializers, requireOptions } from "./model-file.js";
import { createSession, createStepSession, nativeApi } from "./session.js";
import { withNewEntries } from "./step/new-entries.js";
import { planOf } from "./step/plan.js";
import { CopyingSession } from "./step/sessions.js";

// Only the page gives `createStepSession`, to keep a step file's cache in its worker.
export const SESSION_OPTIONS = ["data", "voiceModel", "createSession", "createStepSession"];

/** The `session` of a file with these `bytes`, and the `defaults` of its optional inputs. */
export async function openSession(source, bytes, manifest, options) {
  const { data, signal } = options;
  const shape = manifest.step_file;
  if (shape && (await runsInPlace(options))) {
    const plan = planOf(bytes);
    const file = { plan, shape, dataFile: findDataFile(plan.weights, source, data) };
    const create = options.createStepSession ?? createStepSession;
    return { session: await create(file, signal), defaults: {} };
  }
  const dataFile = findDataFile(initializers(graphOf(bytes)), source, data);
  const { model, defaults } = requireOptions(shape ? withNewEntries(bytes) : bytes);
  const session = await sessionWith(model, dataFile, options);
  return { session: shape ? new CopyingSession(session, defaults, shape) : session, defaults };
}

/** Whether a step file runs in WebAssembly's heap. Native code is quicker, though it copies. */
async function runsInPlace(options) {
  if (options.createStepSession) return true;
  return !(options.createSession || (await nativeApi()));
}

async function sessionWith(model, dataFile, { createSession: own, signal }) {
  const mapped = dataFile && !own && (await nativeApi()) && (await mappedFile(dataFile));
  if (!mapped) return (own ?? createSession)(model, signal, await externalData(dataFile, signal));
  const session = await createSession(model, signal, [], mapped.folder);
  try {
    await mappedFile(dataFile); // An export may have replaced it in between.
  } catch (error) {
    await session.release();
    throw error;
  }
  return {
    async run(feeds, signal) {
      await mapped.checkUnchanged();
      return session.run(feeds, signal);
    },
    release: session.release,
  };
}
