export { Translator } from "./index.js";

/** The search options that translate.mjs has flags for, and the least and the most of each. */
export const OPTIONS: Record<string, [number, number]>;
