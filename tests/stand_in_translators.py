"""Translators whose output is a function of their input, so that a test knows what to expect."""

import functools
import random
import re
import string

import numpy as np

import keras_xformer as kx
from keras_xformer.data.batching import pad
from keras_xformer.tasks.translate import TranslationMethods

HOSTILE = [
    *'<b> </p> <script> ** _ ` [ ](x) ![ # 1. - > | & &amp; --> {x} %s %(a)s $x \\ " ~~ X1'.split(),
    *("\n", "\n\n", "\r", "\u2028", "\x00", "00:00:01,000 --> 00:00:02,000", "http://evil.example"),
]


@functools.cache
def _tokenizer():
    return kx.Tokenizer.train([" ".join(string.printable + "äöüß“”。猫犬はがでした")], 200)


class StandIn(TranslationMethods):
    """`seen` holds each list of texts that it was given."""

    def __init__(self, function, max_length=1024):
        self.tokenizer, self.max_length = _tokenizer(), max_length
        self.function, self.seen = function, []

    def translate(self, texts, **options):
        rows = self._encode_sources(texts)
        assert not any(self.tokenizer.unknown_id in row for row in rows), texts
        self.seen += [texts] if texts else []
        return [*map(self.function, texts)]


class Scripted(TranslationMethods):
    """The real text methods, over a search that writes `function` of each source that it reads."""

    max_length = 200

    def __init__(self, function, by_sentence=True, tokenizer=None):
        self.tokenizer, self.search_options = tokenizer or _tokenizer(), {}
        self.function, self.by_sentence, self.seen = function, by_sentence, []

    def _run(self, ids, options=None, cache=None):
        sources = [self.tokenizer.decode(row[row >= 0]) for row in ids]
        self.seen += filter(None, sources)
        count, limit = options.num_return_sequences, options.max_new_tokens or None
        texts = [x and self.function(x) + "!" * n for x in sources for n in range(count)]
        rows = [row[:limit] for row in self.tokenizer.encode_batch(texts)]
        return {"sequences": pad(rows), "scores": -np.array([*map(len, texts)], float)}


def copying():
    """Through its tokenizer, as a network would."""
    return StandIn(lambda text: _tokenizer().decode(_tokenizer().encode(text)))


def shouting(**settings):
    return StandIn(str.upper, **settings)


def careless():
    """It writes capitals, with the faults that t5-small has wherever it is shown more than words.

    It knows no word with a mark in it or a stand-in against it, and it moves spaces around signs.
    """

    def translate(text):
        text = re.sub(r"(?<![\w&])[a-zA-Z]+(?![\w]|&\w)", lambda word: word[0].upper(), text)
        text = re.sub(r"([$@:#\\])(?=\w)", r"\1 ", text).replace("&&", "&")
        return re.sub(r" (?=\.\w)", "", text)

    return StandIn(translate)


def reversing():
    """It writes the words in capitals, and in the opposite order."""
    return StandIn(lambda text: " ".join(text.upper().rstrip(".").split()[::-1]))


def garbling(seed):
    """It drops, repeats, moves, glues and invents words, markup among them."""

    def garble(text):
        draw = random.Random(f"{seed} {text}")
        words = text.swapcase().replace("x", "X").split()
        for _ in range(draw.randint(0, 4)):
            place = draw.randint(0, len(words))
            match draw.randrange(6):
                case 0:
                    del words[place : place + draw.randint(1, 9)]
                case 1:
                    words[place:place] = words[:2]
                case 2:
                    draw.shuffle(words)
                case 3:
                    words[place : place + 2] = ["".join(words[place : place + 2])]
                case _:
                    words.insert(draw.choice([0, place, len(words)]), draw.choice(HOSTILE))
        return " ".join(words)

    return StandIn(garble)


# Python, a SavedModel and JavaScript must all find the same sentences in these.
PARAGRAPHS = [
    "Hello. Goodbye. See you tomorrow. Do not open the door.",
    'Mr. J. K. Smith said "Go." Then he left! Is No. 5 open? "Is it?" he asked.',
    "It rose 3.5 percent, e.g. in June. I am 25. Am 5. Mai kam der 3. Zug. (It rained.) We ran.",
    "Dear Anna,\r\n\r\nthe tea is hot. Come soon.\n- one cat\n- two dogs",
    "1. Open it. 2. Close it.",
    "a cat ran. a dog ran.",
    "I like it. it is good! really? yes. Tea, etc. is approx. five. Wait... go (now!) and see.",
    "tea, milk etc. are here. come.",
    "Name\tPrice\t5",
    "猫は。犬は。",
    " One sentence. ",
    "See a.example/?Q=1 or <!-- this.",
    "12/25/2020",
    "",
]
