// A model's errors and notices are written for programs, and name options that the page lacks.

const REWORDINGS = [
  [/[^.]*`(?:kx\.)?truncat\w+`[^.]*\./, " Shorten it."],
  [/(?<=^The conversation .*)Shorten it\./, "Shorten your message, or start a new chat."],
  [/^A request's body may have (.*)\./, "The text is over the $1 that the server takes. Shorten it."],
  [/Give `?by_sentence.*/, "Put each sentence on a line of its own."],
  [/Lower `?num_beams.*/, "Use fewer beams."],
  [/`?(?:options\.)?num_beams`?/, "the number of beams"],
  [/the limit that `?max_new_tokens`? sets/, "the model's length limit"],
  [/`?(source|target)_language`?/g, "--$1-language when you export the model"],
];

/** The message, with what someone at the page can do about it. */
export function forPage(message) {
  let text = message;
  for (const [pattern, words] of REWORDINGS) text = text.replace(pattern, words);
  return text.replace(/^the /, "The ");
}
