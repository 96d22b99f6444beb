"""From a caller's texts to the sources that a translator searches, and back, losing nothing."""

import itertools
import re
import unicodedata
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Literal, NamedTuple

from keras_xformer.documents.phrases import Phrase, with_stand_ins
from keras_xformer.documents.protecting import Protector
from keras_xformer.documents.sentences import is_far_shorter, split_sentences, units_of_lines
from keras_xformer.documents.translating import PhraseJob, written
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError, Truncation, current_truncation
from keras_xformer.inputs.tokenizer import CheckpointTokenizer, Tokenizer
from keras_xformer.tasks.searching import Scored
from keras_xformer.tasks.text_methods import max_characters

AS_THEY_ARE = {"by_sentence": False}  # The option for the sentences of a document.
MAX_TEXT_CHARACTERS = 1_000_000  # Of a text that is split into sentences.

# What tells a checkpoint to translate: T5's prefix, MADLAD's, and that of a multilingual Marian.
INSTRUCTION = re.compile(
    r"(?i:translate[ a-z]{0,40} (?:to|into) [ a-z]{1,30}:\s*)|<2[\w-]{2,12}>\s*|>>\w{2,12}<<\s*"
)
_UNSPACED_END = re.compile("[\u3000-\u9fff\uff00-\uffef][”’]?$")


class Translation(Scored):
    """A translation and its score: its log-probability divided by the length penalty.

    It unpacks as `(text, score)`. The score of several sentences is the sum of theirs.

    Attributes:
        finish_reason: `"length"` if any of it was cut at `max_new_tokens`, and else `"stop"`.
        source_tokens: How many the model read for it, with the prefix, in all its sentences.
        new_tokens: How many it wrote, with the end tokens.
    """

    source_tokens = new_tokens = 0


class Manner(NamedTuple):
    """How a model takes one text.

    Attributes:
        instruction: What the text opens with, and so each of its sentences must.
        by_sentence: Whether it is split. With None it is not, but must not lose sentences.
        signs: What becomes of those that the vocabulary lacks. They are `"kept"` at any cost by a
            model that writes all that it reads. One that may leave things out gets stand-ins for
            them, which are `"restored"` where it writes those. Or they are just `"read"`.
    """

    instruction: str
    by_sentence: bool | None
    signs: Literal["kept", "restored", "read"]


def manner_of(
    text: str, tokenizer: Tokenizer, prefix: str, by_sentence: bool | None, in_full: bool | None
) -> Manner:
    """What neither the caller nor `fit` has said follows from the kind of checkpoint.

    `in_full` is whether the model's results are about as long as their sources.
    """
    instruction, translates = "", True
    if isinstance(tokenizer, CheckpointTokenizer):
        if (typed := INSTRUCTION.match(text)) and not is_blank(text[typed.end() :]):
            instruction = typed[0]
        # Like T5, Marian starts from its padding token, but that is not its first.
        is_marian = tokenizer.splits_targets_apart or 0 != tokenizer.pad_id == tokenizer.start_id
        is_told = instruction or INSTRUCTION.match(prefix)
        translates = bool(is_told or is_marian or tokenizer.languages)
        by_sentence = translates if by_sentence is None else by_sentence
    if by_sentence or (translates if in_full is None else in_full):
        return Manner(instruction, by_sentence, "kept")
    return Manner(instruction, by_sentence, "restored" if tokenizer.is_pretrained else "read")


Results = list[Translation]  # Of one source, best first.
Steps = Generator[list[str], list[Results], Results]  # It yields sources, and is sent theirs.


class TextsJob:
    """Translates texts in rounds of searches. Most need one round.

    Args:
        protector: For the model's vocabulary.
        language: The code of the texts' language, for finding their sentences.
        count: The results that are wanted for each text.
        max_length: The most tokens in a source. The search refuses or cuts a longer one.
    """

    def __init__(self, protector: Protector, language: str, count: int, max_length: int) -> None:
        self._protector, self._language = protector, language
        self._count, self._max_length = count, max_length

    def run(
        self,
        texts: Sequence[str],
        manners: Sequence[Manner],
        search: Callable[[list[str]], list[Results]],
    ) -> list[Results]:
        """The results of each text. `search` is given each round's sources."""
        bodies = [text[len(x.instruction) :] for text, x in zip(texts, manners, strict=True)]
        pieces = [self._pieces(i, text, manners[i]) for i, text in enumerate(bodies)]
        owners = [index for index, own in enumerate(pieces) for _ in own[1::2]]
        sentences = zip(owners, (x for own in pieces for x in own[1::2]), strict=True)
        jobs = [
            (self._one_of_several if len(pieces[index]) > 3 else self._steps)(text, manners[index])
            for index, text in sentences
        ]

        def search_for(asked: list[tuple[int, str]]) -> list[Results]:
            try:
                return search([manners[owners[job]].instruction + text for job, text in asked])
            except InputError as error:
                index = owners[asked[error.index][0]]
                raise _blamed(error, index, is_part=len(pieces[index]) > 3) from None

        found = iter(_in_rounds(jobs, search_for))
        results = [_joined(own[::2], [next(found) for _ in own[1::2]]) for own in pieces]
        for index, (text, manner) in enumerate(zip(bodies, manners, strict=True)):
            if manner.by_sentence is None and is_far_shorter(text, results[index][0].text):
                problem = (
                    "has several sentences, but came back far shorter. Give `by_sentence` as True "
                    "for a model that takes one sentence at a time, and else as False."
                )
                raise InputError("Text", index, problem)
        return results

    def _pieces(self, index: int, text: str, manner: Manner) -> list[str]:
        """Its sentences, with what stands around each of them before, between and after."""
        if not manner.by_sentence:
            return ["", text, ""]
        if truncation := current_truncation():
            pieces = self._first_sentences(text[:MAX_TEXT_CHARACTERS], truncation)
        elif len(text) > MAX_TEXT_CHARACTERS:
            size = f"has over {MAX_TEXT_CHARACTERS:,} characters."
            raise InputError("Text", index, f"{size} Split it, or translate a document.", size)
        else:
            pieces = split_sentences(text, self._language)
        if len(pieces) > 3 and self._count > 1:
            problem = (
                "has several sentences, which are translated one by one, so it has only one "
                "result. Split it, or leave out `num_return_sequences`."
            )
            raise InputError("Text", index, problem)
        return pieces

    def _first_sentences(self, text: str, truncation: Truncation) -> list[str]:
        """`_pieces` of a text that is to be cut at `max_length`, as any model's would be."""
        pieces, tokenizer = split_sentences(text, self._language), self._protector.tokenizer
        if len(pieces) == 3:
            return pieces
        frame = len(tokenizer.encode(""))
        sizes = (len(row) - frame for row in tokenizer.encode_batch(pieces[1::2]))
        count = sum(total + frame <= self._max_length for total in itertools.accumulate(sizes))
        if 2 * count + 1 == len(pieces):
            return pieces
        truncation.count += count > 0  # Or else the search cuts the first, and counts it.
        return [*pieces[: 2 * max(count, 1)], ""]

    def _steps(self, source: str, manner: Manner) -> Steps:
        is_too_long = len(source) > max_characters(self._max_length)
        if is_blank(source) or is_too_long or manner.signs == "read":
            return _as_it_is(source)
        has_lines = manner.by_sentence and re.search("[\r\n]", source.strip())
        if not (has_lines or self._protector.would_lose(source)):
            return _as_it_is(source)
        if manner.signs == "restored":
            return _restoring(*self._protector.with_stand_ins(source))
        return self._keeping(source)

    def _one_of_several(self, source: str, manner: Manner) -> Steps:
        """Among other sentences, nobody would notice that the model wrote nothing for this one."""
        results = yield from self._steps(source, manner)
        if is_blank(results[0].text):
            results = yield from self._keeping(source)
        return results

    def _keeping(self, source: str) -> Steps:
        """As in a document: in parts, if the model loses a stand-in or writes nothing.

        There is a phrase for each result. The second takes the second result of every search.
        """
        plain = units_of_lines(unicodedata.normalize("NFC", source.strip()))
        units = with_stand_ins(self._protector.protect_plain(plain))
        found, results = dict[str, Results](), []
        for rank in range(self._count):
            phrase = Phrase(units)
            job = PhraseJob([phrase], self._protector)
            while sources := job.needed():
                if new := [source for source in sources if source not in found]:
                    found.update(zip(new, (yield new), strict=True))
                job.give(sources, [found[source][rank].text for source in sources])
            used = [found[text][rank] for text in _written_parts(phrase) if text in found]
            results.append(_summed(written([phrase]), used))
        return results


def _as_it_is(source: str) -> Steps:
    (results,) = yield [source]
    return results


def _restoring(source: str, spans: dict[str, str]) -> Steps:
    (results,) = yield [source]
    names = re.compile(rf"(?:{'|'.join(spans)})(?!\d)" if spans else "(?!)")
    return [_summed(names.sub(lambda name: spans[name[0]], x.text), [x]) for x in results]


def _in_rounds(
    jobs: list[Steps], search: Callable[[list[tuple[int, str]]], list[Results]]
) -> list[Results]:
    """What each job returns. All that the jobs ask for in a round is searched together."""
    done: list[Results] = [[] for _ in jobs]
    answers: dict[int, list[Results] | None] = dict.fromkeys(range(len(jobs)))
    while answers:
        asked = {}
        for job, answer in answers.items():
            try:
                asked[job] = next(jobs[job]) if answer is None else jobs[job].send(answer)
            except StopIteration as end:
                done[job] = end.value
        sources = [(job, text) for job, texts in asked.items() for text in texts]
        found = iter(search(sources) if sources else ())
        answers = {job: [next(found) for _ in texts] for job, texts in asked.items()}
    return done


def _written_parts(phrase: Phrase) -> Iterator[str]:
    """The texts whose translations make up a finished phrase."""
    if not phrase.parts:
        yield phrase.text
    for part in phrase.parts:
        if isinstance(part, Phrase):
            yield from _written_parts(part)


def _summed(text: str, parts: Sequence[Translation]) -> Translation:
    is_cut = any(part.finish_reason == "length" for part in parts)
    whole = Translation(text, sum((x.score for x in parts), 0.0), "length" if is_cut else "stop")
    whole.source_tokens = sum(part.source_tokens for part in parts)
    whole.new_tokens = sum(part.new_tokens for part in parts)
    return whole


def _joined(gaps: list[str], sentences: list[Results]) -> Results:
    """A source without spaces between its sentences may have a translation that needs them."""
    if gaps == ["", ""]:
        return sentences[0]
    results = []
    for parts in zip(*sentences, strict=True):
        inner = [
            gap or ("" if _UNSPACED_END.search(part.text) else " ")
            for part, gap in zip(parts, gaps[1:-1], strict=False)
        ]
        texts = zip((x.text for x in parts), [*inner, gaps[-1]], strict=True)
        results.append(_summed("".join([gaps[0], *itertools.chain(*texts)]), parts))
    return results


def _blamed(error: InputError, index: int, is_part: bool) -> InputError:
    """An error about a source, as one about the text that it comes from."""
    problem, size = error.problem, error.size
    if is_part and size:
        problem, size = (x.replace("has ", "has a sentence of ", 1) for x in (problem, size))
    return type(error)(error.noun, index, problem, size)
