"""Conversations as the tokens that a checkpoint was trained on."""

import bisect
import copy
import datetime
import functools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

from keras_xformer.data.conversations import Message, is_reply
from keras_xformer.generation.streaming import before_stop
from keras_xformer.inputs.texts import as_texts
from keras_xformer.inputs.tokenizer import CheckpointTokenizer, Tokenizer

# A noncharacter, which no text is meant to hold. It goes inside each special token that a message
# spells, and the prompt is tokenized in parts between these. So a message cannot end its turn.
_BREAK = "\ufdd0"
_END_OF_BEGUN = "\ufdd1"  # Another, which marks where a begun reply breaks off.

# What a template is given anyway, and what transformers would not take for a variable.
_OWN_NAMES = frozenset(
    """
    messages tools documents add_generation_prompt continue_final_message chat_template
    raise_exception strftime_now namespace range dict self
    """.split()
)


class ConversationTooLongError(ValueError):
    """The messages leave too little room for a reply in the model's context."""


class ChatFormat:
    """A tokenizer's chat template, which runs in Jinja's sandbox with transformers' settings.

    Args:
        tokenizer: The model's.
        variables: A caller's settings for the template, such as `enable_thinking`.
    """

    def __init__(self, tokenizer: Tokenizer, variables: Mapping[str, Any] | None = None) -> None:
        if not (isinstance(tokenizer, CheckpointTokenizer) and tokenizer.chat_template):
            raise ValueError(
                "This model has no chat template, so it can only continue text. Use an "
                "instruction-tuned checkpoint."
            )
        self._tokenizer = tokenizer
        self._source = tokenizer.chat_template
        self._specials = [token for token in tokenizer.special_tokens if token[1:]]
        self._to_break = _any_of(self._specials)
        self._variables = self._checked_variables(variables or {})

    def mentions(self, text: str) -> bool:
        """Whether the template's source holds this text."""
        return text in self._source

    def render(self, messages: Sequence[Message], open_turn: bool = True, tools: Any = None) -> str:
        """The text of the messages and, with `open_turn`, what begins the assistant's reply."""
        try:
            text: str = _compiled(self._source).render(
                **self._variables,
                **self._tokenizer.named_tokens,
                messages=messages,
                add_generation_prompt=open_turn,
                tools=tools or None,
                documents=None,
            )
        except Exception as error:  # A template can raise any of Python's errors.
            raise ValueError(f"The chat template failed: {error}") from error
        return text

    def prompt(self, messages: Sequence[Message], tools: Any = None, goes_on: bool = False) -> str:
        """The text after which the reply comes. With `goes_on`, the last message begins it."""
        if not goes_on:
            return self.render(messages, tools=tools)
        *earlier, last = messages
        if last["role"] != "assistant" or last.get("tool_calls"):
            raise ValueError("`continue_final_message` needs a last message of the assistant's.")
        marked = {**last, "content": last["content"] + _END_OF_BEGUN}
        text, found, _ = self.render([*earlier, marked], False, tools).rpartition(_END_OF_BEGUN)
        if not found:
            raise ValueError("The chat template drops the last message, so it cannot be continued.")
        return text

    def guarded_prompt(
        self,
        messages: Sequence[Message],
        tools: Any = None,
        goes_on: bool = False,
        most_characters: float = math.inf,
    ) -> str:
        """`prompt` for `encode`, in which only the template's own special tokens count."""
        text = self.prompt(self._guarded(messages), self._guarded(tools), goes_on)
        if len(text) > most_characters:
            raise ConversationTooLongError(
                f"The conversation has {len(text):,} characters, which is far more than the model "
                "reads at most. Shorten it."
            )
        if (chat := self._safe_for(messages, tools)) is not self:
            text = chat.prompt(chat._guarded(messages), chat._guarded(tools), goes_on)
        return as_texts([text])[0]

    def encode(self, text: str) -> list[int]:
        """The tokens of a `guarded_prompt`."""
        return self._encode(text)[0]

    def before_end_of_turn(self, reply: str) -> str:
        """A reply as the template writes it, without what ends its turn."""
        ends = [piece for piece in map(self._tokenizer.piece, self._tokenizer.end_ids) if piece]
        return before_stop(reply.removesuffix(self._after_reply()), ends)

    def special_ids(self, text: str) -> tuple[int, ...]:
        """The special tokens that `text` spells."""
        return tuple(i for token, i in self._tokenizer.special_tokens.items() if token in text)

    def turns(
        self, messages: Sequence[Message], tools: Any = None
    ) -> tuple[list[int], list[range]]:
        """The tokens of a whole conversation, and which are each reply with its end token."""
        chat = self._safe_for(messages, tools)
        messages, tools = chat._guarded(messages), chat._guarded(tools)
        text = chat.render(messages, False, tools)
        ids, ends = self._encode(text)
        replies = []
        for index, message in enumerate(messages):
            if not (index and is_reply(message)):
                continue
            before = chat.render(messages[:index], True, tools)
            after = chat.render(messages[: index + 1], False, tools)
            if not text.startswith(before):
                raise ValueError(
                    "The chat template rewrites earlier turns as a conversation grows, so the "
                    "replies cannot be found. Give each conversation one reply."
                )
            turn = range(*(bisect.bisect_right(ends, len(part)) for part in (before, after)))
            stop = next((i + 1 for i in turn if ids[i] in self._tokenizer.end_ids), turn.stop)
            replies.append(range(turn.start, stop))
        return ids, replies

    def end_of_turn(self) -> int | None:
        """The special token that the template puts straight after a reply, if there is one."""
        rest, specials = self._after_reply().lstrip(), self._tokenizer.special_tokens
        return next((specials[token] for token in specials if rest.startswith(token)), None)

    def _checked_variables(self, variables: Mapping[str, Any]) -> Any:
        """They are guarded as messages are."""
        for name in variables:
            if not isinstance(name, str) or name in _OWN_NAMES or name.endswith("_token"):
                raise ValueError(f"`chat_template_kwargs` cannot set {name!r:.60}.")
        try:
            return self._guarded(json.loads(json.dumps(variables)))
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"`chat_template_kwargs` must be plain JSON: {error}") from None

    def _after_reply(self) -> str:
        reply = {"role": "assistant", "content": _END_OF_BEGUN}
        text = self.render([{"role": "user", "content": "a"}, reply], open_turn=False)
        return text.partition(_END_OF_BEGUN)[2]

    def _safe_for(self, messages: Sequence[Message], tools: Any) -> "ChatFormat":
        """Itself, unless its template would make a special token out of parts of these texts.

        SmolLM3's deletes "/think", and others join two texts. Then a break must follow each sign
        that can begin a special token. That is not the rule, since it changes a text's tokens.
        """
        signs = {x[0] for x in self._specials if not (x[0].isalnum() or x[0].isspace())}
        wary = copy.copy(self)
        wary._to_break = _any_of([*self._specials, *sorted(signs)])
        wary._variables = wary._guarded(self._variables)
        usual, broken = self._guarded([messages, tools]), wary._guarded([messages, tools])
        if (usual, self._variables) == (broken, wary._variables):
            return self
        found = self._to_break.findall(self.render(usual[0], False, usual[1]))
        own = self._to_break.findall(wary.render(broken[0], False, broken[1]))
        return self if found == own else wary

    def _guarded(self, value: Any) -> Any:
        """Messages or tools, with a break in each special token that any of their texts spells."""
        if isinstance(value, str):
            return self._to_break.sub(rf"\g<0>{_BREAK}", value)
        if isinstance(value, Mapping):
            return {self._guarded(key): self._guarded(part) for key, part in value.items()}
        return [*map(self._guarded, value)] if isinstance(value, list | tuple) else value

    def _encode(self, text: str) -> tuple[list[int], list[int]]:
        """The ids, and where in `text` each token ends."""
        ids, ends, offset = [], [], 0
        for part in text.split(_BREAK):
            part_ids, part_ends = self._tokenizer.encode_with_ends(part)
            ids += part_ids
            ends += [offset + end for end in part_ends]
            offset += len(part) + 1
        return ids, ends


def _any_of(texts: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of each. Its group is the whole text."""
    return re.compile(f"(?=({'|'.join(map(re.escape, texts)) or '(?!)'})).", re.DOTALL)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> Any:
    from jinja2 import ext, sandbox

    class Generation(ext.Extension):
        """Some templates mark replies with this tag, which prints what it holds."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    def refuse(reason: str) -> NoReturn:
        raise ValueError(reason)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = lambda x, **how: json.dumps(x, **{"ensure_ascii": False, **how})
    environment.globals["raise_exception"] = refuse
    environment.globals["strftime_now"] = lambda form: datetime.datetime.now().strftime(form)
    return environment.from_string(source)
