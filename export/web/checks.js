// Checks of what a caller gives.

/** An input cannot be taken, as when it is too long. The model and the options are not at fault. */
export class InputError extends Error {
  name = "InputError";
}

/** For a message, as in "it is an array". */
export function kindOf(value) {
  return Array.isArray(value) ? "an array" : `of type ${value?.[Symbol.toStringTag] ?? typeof value}`;
}

/** `subject` begins the message, as in "The text". */
export function checkText(text, subject) {
  if (typeof text !== "string") {
    throw new TypeError(`${subject} must be a string, but is ${kindOf(text)}.`);
  }
  if (!text.isWellFormed()) {
    throw new InputError(`${subject} is not valid Unicode: it has half of a surrogate pair.`);
  }
}

/** Refuses any option but `known` and `signal`, which every method takes. */
export function checkOptions(options, known) {
  if (typeof options !== "object" || options === null || Array.isArray(options)) {
    throw new TypeError("The options must be an object.");
  }
  const names = [...known, "signal"];
  const unknown = Object.keys(options).find((name) => !names.includes(name));
  if (unknown) throw new Error(`Unknown option ${unknown}. Choose from ${names.join(", ")}.`);
  options.signal?.throwIfAborted();
}

/** It must be a positive integer, or left out. */
export function checkCount(count, name) {
  if (count !== undefined && !(Number.isInteger(count) && count > 0)) {
    throw new Error(`${name} must be a positive integer, but is ${count}.`);
  }
}

/** It must be true, false or left out. */
export function checkFlag(flag, name) {
  if (flag !== undefined && typeof flag !== "boolean") {
    throw new TypeError(`${name} must be true or false, but is ${flag}.`);
  }
}
