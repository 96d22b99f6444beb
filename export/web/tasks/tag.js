// Tagging: the named entities in a text. The graph reads a long text in windows.

import { checkOptions } from "../checks.js";
import { TextModel } from "../text-model.js";
import { argmax, mean, rowOf, softmax, sum } from "../numbers.js";
import { trimmed } from "../text/affixes.js";

const MAX_TEXT_LENGTH = 250_000;
const OUTSIDE_THRESHOLD = 0.7; // A word is in an entity unless O is this probable.

export class Tagger extends TextModel {
  static task = "tag";

  async tag(text, options = {}) {
    checkOptions(options, []);
    this._checkCharacters(text, "The text");
    const { labels, affixes, exact_tags: areExact } = this.manifest;
    const { ids, words } = this.tokenizer.splitWords(text);
    if (!words.length) return [];
    const logits = await this._forward(this._fitting(ids, "The text"), options.signal);
    const chances = words.map(({ first }) => softmax(rowOf(logits, first, labels.length)));
    const found = (areExact ? joinTags : findEntities)(chances, labels.map(parseTag));
    return found.map(({ first, last, label, score }) => {
      const [start, end] = trimmed(text, words[first].span, words[last].span, affixes);
      return { start, end, text: text.slice(start, end), label, score };
    });
  }

  get _maxInputLength() {
    return MAX_TEXT_LENGTH;
  }
}

/** A tag in IOB, BIOES, BMES or BILOU form. One without a prefix counts as an I. */
function parseTag(tag) {
  const [, prefix = "I", kind] = tag.match(/^(?:([BIMESLU])-(?=.))?([^]*)$/);
  return { kind, opens: "BSU".includes(prefix), closes: "ESLU".includes(prefix) };
}

/**
 * For our own tags: O, and then B and I for each kind. Boundaries are settled before kinds, so
 * doubt about a name's kind neither splits nor hides it.
 */
function findEntities(chances, tags) {
  const begin = chances.map((row) => row.filter((_, tag) => tag % 2 === 1));
  const goOn = chances.map((row) => row.filter((_, tag) => tag && tag % 2 === 0));
  const runs = runsOf(
    chances.map(([outside]) => outside < OUTSIDE_THRESHOLD),
    (word) => sum(goOn[word]) > sum(begin[word]),
  );
  return runs.map((run) => {
    const kinds = begin[0].map((_, kind) => mean(run.map((x) => begin[x][kind] + goOn[x][kind])));
    const best = argmax(kinds);
    return { first: run[0], last: run.at(-1), label: tags[1 + 2 * best].kind, score: kinds[best] };
  });
}

/** For a checkpoint's: from each word's likeliest tag, as transformers' pipeline finds entities. */
function joinTags(chances, tags) {
  const best = chances.map((row) => tags[argmax(row)]);
  const runs = runsOf(
    best.map(({ kind }) => kind !== "O"),
    (word) => best[word].kind === best[word - 1].kind && !best[word].opens && !best[word - 1].closes,
  );
  return runs.map((run) => {
    const score = mean(run.map((word) => Math.max(...chances[word])));
    return { first: run[0], last: run.at(-1), label: best[run[0]].kind, score };
  });
}

/** The words of each entity. `continues` says whether a word joins the one before it. */
function runsOf(isInside, continues) {
  const runs = [];
  for (const word of isInside.keys()) {
    if (!isInside[word]) continue;
    if (isInside[word - 1] && continues(word)) runs.at(-1).push(word);
    else runs.push([word]);
  }
  return runs;
}
