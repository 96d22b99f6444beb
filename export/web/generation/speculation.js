// Guessing the next tokens from the text so far, as `generation/speculation.py` explains.

const MAX_GUESSES = 15;

// By the length of the match, from 1 up: the chance that the next token repeats too, at first.
const CHANCES = [0.15, 0.3, 0.45, 0.55, 0.65, 0.75, 0.8, 0.85];
const LEARNING_RATE = 0.15;

export class Guesser {
  #ids;
  #tokenCost;
  #chances = [0, ...CHANCES];
  #length; // Of the longest ending that has come before.
  #source; // The place of what followed it then.

  /** `tokenCost` is what one more token adds to a step's time, as a share. */
  constructor(ids, tokenCost) {
    [this.#ids, this.#tokenCost] = [[...ids], tokenCost];
    this.#findMatch();
  }

  /** Goes past a token that was written. */
  add(token) {
    const length = this.#length;
    const isHit = length > 0 && this.#ids[this.#source] === token;
    this.#chances[length] += LEARNING_RATE * (isHit - this.#chances[length]);
    this.#ids.push(token);
    if (isHit)
      [this.#source, this.#length] = [this.#source + 1, Math.min(length + 1, CHANCES.length)];
    else this.#findMatch();
  }

  /** As many tokens as give the most expected tokens for the time. */
  guess() {
    const guess = [];
    const period = this.#ids.length - this.#source;
    let [chance, expected, bestRate] = [1, 1, 1];
    while (this.#length && guess.length < MAX_GUESSES) {
      chance *= this.#chances[Math.min(this.#length + guess.length, CHANCES.length)];
      expected += chance;
      const rate = expected / (1 + (guess.length + 1) * this.#tokenCost);
      if (rate <= bestRate) break;
      bestRate = rate;
      guess.push(this.#ids[this.#source + (guess.length % period)]);
    }
    return guess;
  }

  /** Of equally long matches, the latest counts. */
  #findMatch() {
    const ids = this.#ids;
    [this.#length, this.#source] = [0, 0];
    for (let end = ids.length - 1; end > 0 && this.#length < CHANCES.length; end--) {
      const most = Math.min(end, CHANCES.length);
      let length = 0;
      while (length < most && ids[end - 1 - length] === ids[ids.length - 1 - length]) length += 1;
      if (length > this.#length) [this.#length, this.#source] = [length, end];
    }
  }
}
