"""A reasoning model's thinking, which comes between two tags before its answer."""

import re
from collections.abc import Callable, Mapping
from typing import Any, Literal

from keras_xformer.generation.chat import ChatFormat
from keras_xformer.generation.streaming import SettledText
from keras_xformer.inputs.tokenizer import Tokenizer

OPENING, CLOSING = "<think>", "</think>"
SPACES = " \t\r\n"  # Around the tags, they belong to neither the thinking nor the answer.
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")

_SWITCH = "enable_thinking"
# A model may write the tag again after a template that has written it.
_LEADING_TAGS = re.compile(f"(?:[{SPACES}]*{OPENING}){{1,2}}[{SPACES}]*")


def template_variables(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What `chat_template_kwargs` and `reasoning_effort` tell a template."""
    given, effort = arguments.get("chat_template_kwargs"), arguments.get("reasoning_effort")
    if not isinstance(given, Mapping | None):
        raise ValueError(f"`chat_template_kwargs` must be a dictionary, but is {given!r:.60}.")
    variables = dict(given or {})
    if not isinstance(variables.get(_SWITCH, True), bool):  # Templates ignore "false" and 0.
        raise ValueError(f"`{_SWITCH}` must be true or false, but is {variables[_SWITCH]!r:.20}.")
    if effort is None:
        return variables
    if effort not in EFFORTS:
        raise ValueError(
            f"`reasoning_effort` must be one of {', '.join(EFFORTS)}, but is {effort!r:.20}."
        )
    if effort == "none" and variables.get(_SWITCH):
        raise ValueError(f'A `reasoning_effort` of "none" contradicts `{_SWITCH}`. Give only one.')
    return {"reasoning_effort": effort, _SWITCH: effort not in ("none", "minimal"), **variables}


def thinking_so_far(
    chat: ChatFormat, prompt: str, begun: str, arguments: Mapping[str, Any]
) -> str | None:
    """What the prompt holds of the reply's thinking, tag included. None if no more can come.

    Args:
        chat: A model reasons if its template knows the tags.
        prompt: As rendered.
        begun: The part of the reply that the caller wrote, with which the prompt ends.
        arguments: `ChatArguments`. If they turn thinking off in vain, that is an error.
    """
    if not (chat.mentions(OPENING) or chat.mentions(CLOSING)):
        return None
    if begun := begun.lstrip(SPACES):
        return begun if begun.startswith(OPENING) and CLOSING not in begun else None
    prompt = prompt.rstrip(SPACES)
    if prompt.endswith(CLOSING):
        return None
    is_opened = prompt.endswith(OPENING)
    switch = (arguments.get("chat_template_kwargs") or {}).get(_SWITCH)
    is_unwanted = switch is False or arguments.get("reasoning_effort") == "none"
    if is_unwanted and (is_opened or not chat.mentions(_SWITCH)):
        raise ValueError(
            "This model's chat template has no way to turn thinking off. Leave out "
            f"`reasoning_effort` and `{_SWITCH}`: the thinking is set apart from the answer anyway."
        )
    return OPENING if is_opened else ""


def after_thinking(text: str) -> str:
    """A reply's text without the thinking that opens it, if it has any."""
    thinking, closing, answer = text.partition(CLOSING)
    is_thinking = not thinking.strip(SPACES) or thinking.lstrip(SPACES).startswith(OPENING)
    return answer.lstrip(SPACES) if closing and is_thinking else text


class Thinking:
    """Tells one reply's thinking from its answer, as its tokens come.

    Only a tag at the very start opens the thinking, and the first closing tag ends it.

    Args:
        tokenizer: The model's.
        decode: Gives the text of tokens that follow others, with the tags.
        so_far: From `thinking_so_far`.

    Attributes:
        answer_start: The index of the answer's first token, once that is known.
    """

    def __init__(
        self, tokenizer: Tokenizer, decode: Callable[[list[int]], str], so_far: str
    ) -> None:
        self._decode = decode
        self.answer_start: int | None = None
        self._place: Literal["before", "inside", "after"] = "before"
        self._undecided = ""  # The last characters, which may be part of a tag.
        self._tokens_read = 0
        self._skipped = 0  # The characters of the answer's first token that come before it.
        self._advance(so_far)
        self._text = SettledText(tokenizer, lambda ids: so_far + decode(ids), [CLOSING])
        self._settled, self._sent = "", len(_without_opening(so_far))

    @property
    def token_count(self) -> int:
        """Of the thinking so far, with its tags."""
        if self.answer_start is not None:
            return self.answer_start
        return 0 if self._place == "before" else self._tokens_read

    def read(self, ids: list[int], is_last: bool) -> None:
        """Go past the new ones among all ids so far."""
        while self.answer_start is None and self._tokens_read < len(ids):
            self._advance(self._decode([ids[self._tokens_read]]))
            self._tokens_read += 1
        if is_last:
            self.answer_start = self.token_count

    def answer(self, ids: list[int]) -> str:
        """The text after the thinking, for ids that have been read."""
        if self.answer_start is None:
            return ""
        return self._decode(ids[self.answer_start :])[self._skipped :].lstrip(SPACES)

    def more(self, ids: list[int], is_last: bool) -> str:
        """The thinking that has not been given out yet, for ids that have been read."""
        if self._place == "before" or self._text.has_stopped:
            return ""
        self._settled += self._text.more(ids, is_last)
        text = _without_opening(self._settled).rstrip(SPACES)
        if OPENING.startswith(text) and not (is_last or self._text.has_stopped):
            return ""
        new, self._sent = text[self._sent :], max(len(text), self._sent)
        return new

    def _advance(self, piece: str) -> None:
        text = self._undecided + piece
        if self._place == "before":
            text = text.lstrip(SPACES)
            if text.startswith(OPENING):
                self._place = "inside"
            elif not OPENING.startswith(text):
                self.answer_start = 0
        if self._place == "inside":
            if CLOSING in text:
                self._place, text = "after", text.partition(CLOSING)[2]
            else:
                text = text[-len(CLOSING) :]
        if self._place == "after" and (text := text.lstrip(SPACES)):
            self.answer_start, self._skipped = self._tokens_read, len(piece) - len(text)
        self._undecided = text


def _without_opening(text: str) -> str:
    tags = _LEADING_TAGS.match(text)
    return text[tags.end() :] if tags else ""
