// Guessing the next tokens from the text so far, as `generation/speculation.py` explains.

const MAX_GUESSES = 15;

// By the length of the match, from 1 up: the chance that the next token repeats too, at first.
const CHANCES = [0.15, 0.45, 0.6, 0.7, 0.75, 0.85, 0.88, 0.92];
const LEARNING_RATE = 0.1;

// How likely a token must be, with all before it, to be worth checking. WebAssembly is slow at
// arithmetic, so one more token adds about this share of a step's time.
const LEAST_CHANCE = 0.6;

export class Guesser {
  #ids;
  #chances = [0, ...CHANCES];
  #length; // Of the longest ending that has come before.
  #source; // The place of what followed it then.

  constructor(ids) {
    this.#ids = [...ids];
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

  /** The tokens that are likely enough, which may be none. */
  guess() {
    const guess = [];
    const period = this.#ids.length - this.#source;
    let chance = 1;
    while (this.#length && guess.length < MAX_GUESSES) {
      chance *= this.#chances[Math.min(this.#length + guess.length, CHANCES.length)];
      if (chance < LEAST_CHANCE) break;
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
