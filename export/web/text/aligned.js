// A text that remembers, as it is normalized and split, where each of its characters came from.

export class Aligned {
  /** `starts` and `ends` hold, for each UTF-16 unit of `text`, a span of the original text. */
  constructor(text = "", starts = [], ends = []) {
    this.text = text;
    this.starts = starts;
    this.ends = ends;
  }

  static of(original) {
    const aligned = new Aligned();
    let start = 0;
    for (const character of original) {
      aligned.append(character, start, start + character.length);
      start += character.length;
    }
    return aligned;
  }

  append(text, start, end) {
    this.text += text;
    for (let unit = 0; unit < text.length; unit++) {
      this.starts.push(start);
      this.ends.push(end);
    }
  }

  slice(from, to) {
    return new Aligned(
      this.text.slice(from, to),
      this.starts.slice(from, to),
      this.ends.slice(from, to),
    );
  }

  /** Where `text.slice(from, to)` came from. */
  span(from = 0, to = this.text.length) {
    return [this.starts[from], this.ends[to - 1]];
  }

  /** Replaces each character. What it becomes has its span. */
  map(change) {
    return this.rewrite(Array.from(this.text, change));
  }

  /** The same, given a replacement for each character. */
  rewrite(replacements) {
    const result = new Aligned();
    let [index, unit] = [0, 0];
    for (const character of this.text) {
      result.append(replacements[index], this.starts[unit], this.ends[unit]);
      index += 1;
      unit += character.length;
    }
    return result;
  }

  /** Replaces each match. As in Python, `content` gets the span of the match's last character. */
  replace(pattern, content) {
    const replacements = [];
    for (const { from, to, isMatch } of this.#parts(pattern)) {
      const characters = Array.from(this.text.slice(from, to));
      if (isMatch) characters.fill("").splice(-1, 1, content);
      for (const character of characters) replacements.push(character);
    }
    return this.rewrite(replacements);
  }

  /** The prefix gets the span of the first character. An empty text stays empty. */
  prepend(prefix) {
    return this.map((character, index) => (index ? character : prefix + character));
  }

  /** Splits at the matches, which `behavior` deals with as in a tokenizer.json. */
  split(pattern, behavior, invert = false) {
    const ranges = [];
    let previous = null;
    for (const part of this.#parts(pattern)) {
      const isDelimiter = part.isMatch !== invert;
      if (previous !== null && JOINS[behavior](previous, isDelimiter)) {
        ranges.at(-1).to = part.to;
      } else if (!(isDelimiter && behavior === "Removed")) {
        ranges.push(part);
      }
      previous = isDelimiter;
    }
    return ranges.map(({ from, to }) => this.slice(from, to));
  }

  /** The matches and what lies between them. None is empty. */
  *#parts(pattern) {
    let done = 0;
    for (const { 0: match, index } of this.text.matchAll(pattern)) {
      if (done < index) yield { from: done, to: index, isMatch: false };
      done = index + match.length;
      if (match) yield { from: index, to: done, isMatch: true };
    }
    if (done < this.text.length) yield { from: done, to: this.text.length, isMatch: false };
  }
}

// Whether a part joins the one before it, given whether each of the two is a delimiter.
const JOINS = {
  Removed: () => false,
  Isolated: () => false,
  Contiguous: (previous, current) => previous === current,
  MergedWithPrevious: (previous, current) => !previous && current,
  MergedWithNext: (previous, current) => previous && !current,
};
