// Question answering: the span of a context that answers a question.

import { checkCount, checkFlag, checkOptions, checkText, InputError } from "../checks.js";
import { TextModel } from "../text-model.js";
import { softmax } from "../numbers.js";
import { isBlank } from "../text/patterns.js";

const MAX_CONTEXT_CHARACTERS = 1_000_000;
const ANSWER_TOKENS = 30;
const OVERLAP = 128; // The tokens that two windows share, unless that is over half of one.
const NOTHING = { start: 0, end: 0, score: 0 };

export class QuestionAnswerer extends TextModel {
  static task = "answer";

  async answer(question, context, options = {}) {
    checkOptions(options, ["no_answer", "max_answer_tokens"]);
    checkFlag(options.no_answer, "no_answer");
    checkCount(options.max_answer_tokens, "max_answer_tokens");
    const { no_answer: mayAbstain = this.manifest.no_answer } = options;
    const { max_answer_tokens: longest = ANSWER_TOKENS } = options;

    let best = { ...NOTHING, logitSum: -Infinity };
    let empty = { ...NOTHING, logitSum: Infinity };
    for (const window of this.#windows(question, context)) {
      const own = choices(window, await this._forward(window.ids, options.signal), longest);
      if (own.best.logitSum > best.logitSum) best = own.best;
      // Most windows rightly have no answer, so the one that is least sure of it counts.
      if (own.empty.logitSum < empty.logitSum) empty = own.empty;
    }
    const isEmpty = best.logitSum === -Infinity || (mayAbstain && best.logitSum < empty.logitSum);
    const { start, end, score } = isEmpty ? empty : best;
    return { text: context.slice(start, end), start, end, score };
  }

  /** Each is the question with a part of the context, whose tokens begin at `offset`. */
  *#windows(question, context) {
    const asked = this.#encodeQuestion(question);
    checkText(context, "The context");
    if (context.length > MAX_CONTEXT_CHARACTERS) {
      throw new InputError(`The context has over ${MAX_CONTEXT_CHARACTERS} characters. Split it.`);
    }
    const tokens = this.tokenizer.spannedTokens(context);
    if (!asked.length || !tokens.length || isBlank(context)) return;
    const { opening, middle, closing } = this.tokenizer.frame;
    const before = [...opening, ...asked, ...middle];
    const room = this.manifest.max_length - before.length - closing.length;
    if (room < 1) throw new InputError("The question leaves no room for its context.");
    const overlap = Math.min(OVERLAP, Math.floor(room / 2));
    for (let start = 0; start < Math.max(tokens.length - overlap, 1); start += room - overlap) {
      const part = tokens.slice(start, start + room);
      const ids = [...before, ...part.map(({ id }) => id), ...closing];
      yield { ids, offset: before.length, spans: part.map(({ span }) => span) };
    }
  }

  /** Without the frame. */
  #encodeQuestion(question) {
    this._checkCharacters(question, "The question");
    if (this._readsAsBlank(question, this.tokenizer.encode(question))) return [];
    const ids = this.tokenizer.encodeUnframed(question);
    const most = Math.floor(this.manifest.max_length / 2);
    if (ids.length > most) {
      throw new InputError(
        `The question has ${ids.length} tokens, but the model takes at most ${most} in a ` +
          "question. Is it the context?",
      );
    }
    return ids;
  }
}

/** A window's `best` span, and its `empty` answer, for which its first token stands. */
function choices({ offset, spans }, logits, longest) {
  const places = [...spans.map((_, index) => offset + index), 0];
  const [starts, ends] = [0, 1].map((side) => places.map((place) => logits[2 * place + side]));
  const [startChances, endChances] = [softmax(starts), softmax(ends)];
  const choice = (first, last, start, end) => ({
    logitSum: Math.fround(starts[first] + ends[last]), // So that ties fall as they do in Python.
    score: startChances[first] * endChances[last],
    start,
    end,
  });

  const hasText = spans.map(([start, end]) => start < end);
  let best = { logitSum: -Infinity };
  for (const first of spans.keys()) {
    for (let last = first; last < Math.min(first + longest, spans.length); last++) {
      const other = choice(first, last, spans[first][0], spans[last][1]);
      if (hasText[first] && hasText[last] && other.logitSum > best.logitSum) best = other;
    }
  }
  return { best, empty: choice(spans.length, spans.length, 0, 0) };
}
