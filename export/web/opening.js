// Choosing how a file is run, and opening its session.

import { externalData, findDataFile } from "./data-file.js";
import { graphOf, initializers, requireOptions } from "./model-file.js";
import { createSession, createStepSession } from "./session.js";
import { planOf } from "./step/plan.js";
import { CopyingSession } from "./step/sessions.js";

// Only the page gives `createStepSession`, to keep a step file's cache in its worker.
export const SESSION_OPTIONS = ["data", "voiceModel", "createSession", "createStepSession"];

/** The `session` of a file with these `bytes`, and the `defaults` of its optional inputs. */
export async function openSession(source, bytes, manifest, options) {
  const { data, signal } = options;
  const shape = manifest.step_file;
  if (shape && (options.createStepSession || !options.createSession)) {
    const plan = planOf(bytes);
    const file = { plan, shape, dataFile: findDataFile(plan.weights, source, data) };
    const create = options.createStepSession ?? createStepSession;
    return { session: await create(file, signal), defaults: {} };
  }
  const weights = await externalData(
    findDataFile(initializers(graphOf(bytes)), source, data),
    signal,
  );
  const { model, defaults } = requireOptions(bytes);
  const session = await (options.createSession ?? createSession)(model, signal, weights);
  return { session: shape ? new CopyingSession(session, defaults, shape) : session, defaults };
}
