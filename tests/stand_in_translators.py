"""Translators whose output is a function of their input, so that a test knows what to expect."""

import functools
import random
import re
import string

import keras_xformer as kx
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
