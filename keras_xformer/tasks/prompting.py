"""From a caller's prompts, conversation and options to completions, for Python and the server."""

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from keras_xformer.data.batching import is_token
from keras_xformer.data.conversations import Message, checked_messages
from keras_xformer.generation.adapting import for_template
from keras_xformer.generation.cache import KeyValueCache
from keras_xformer.generation.call_syntax import call_syntax
from keras_xformer.generation.chat import ChatFormat, ConversationTooLongError
from keras_xformer.generation.completion import Completion, Prompt
from keras_xformer.generation.decoder import Decoder, next_logits
from keras_xformer.generation.grammars import format_rule
from keras_xformer.generation.options import USUAL_NEW_TOKENS, SearchOptions
from keras_xformer.generation.sequences import options_of_samples
from keras_xformer.generation.streaming import checked_stops, decoding_tags
from keras_xformer.generation.thinking import (
    CLOSING,
    OPENING,
    after_thinking,
    template_variables,
    thinking_so_far,
)
from keras_xformer.generation.tools import checked_choice
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError, as_texts
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats, Ids
from keras_xformer.tasks.searching import TextSearchMethods
from keras_xformer.tasks.text_methods import MAX_CHARACTERS_PER_TOKEN

USUAL_REPLY_TOKENS = 512
USUAL_TOKENS_WITH_THINKING = 4096

Stops = str | Sequence[str] | None
Messages = str | Sequence[Message]


class PromptMethods(TextSearchMethods):
    """The part of `GenerationMethods` that goes through the host's loop."""

    def host_decoder(self) -> Decoder:
        """The model, as the loop in `keras_xformer.generation` drives it."""
        raise NotImplementedError

    @property
    def _prefers_host(self) -> bool:
        """Whether the loop also writes what a search inside the model could."""
        return False

    def new_cache(self, rows: int = 1) -> KeyValueCache:
        """An empty cache for `next_logits`, and for an export's `step`."""
        cache = self.host_decoder().new_cache(rows)
        cache.owner = weakref.ref(self)
        return cache

    def _check_cache(self, cache: Any) -> None:
        """Another model's keys would give wrong logits, and no error if their shape is the same."""
        if not isinstance(cache, KeyValueCache) or (cache.owner and cache.owner() is not self):
            raise ValueError("`cache` must come from this model's `new_cache`.")

    def next_logits(self, input_ids: Sequence[Sequence[int]], cache: Any) -> Floats:
        """The logits of each text's next token, as `(rows, vocabulary)`.

        Args:
            input_ids: The whole texts so far, of 1 to `max_length` tokens each.
            cache: From `new_cache`, with a row for each text. It is brought up to date, and what it
                holds is not read again.
        """
        self._check_cache(cache)
        texts = self._prompts(self._padded_ids(input_ids))
        if not all(0 < len(text) <= self.max_length for text in texts):
            raise ValueError(f"Each text must have 1 to {self.max_length:,} tokens.")
        if len(texts) != len(cache):
            raise ValueError(f"There are {len(texts)} texts, but the cache has {len(cache)} rows.")
        logits: Floats = next_logits(self.host_decoder(), texts, cache)[:, 0]
        return logits

    def _prompts(self, ids: Ids, keeps_blank: bool = False) -> list[list[int]]:
        """What is read of each row: no padding or closing token, and nothing of a blank one."""
        frame, prompts = self.tokenizer.frame, []
        for row in ids:
            tokens = row[is_token(row) & (row != self.tokenizer.pad_id)].tolist()
            tokens = tokens[:-1] if tokens and tokens[-1] in frame.closing else tokens
            has_words = any(x not in frame.opening and x not in frame.closing for x in tokens)
            prompts.append(tokens if has_words or keeps_blank else [])
        return prompts

    @property
    def _max_text_length(self) -> int:
        """A prompt must fit the context. A row of ids may be longer, as a continuation grows."""
        return self.max_length

    def _tokenize(self, tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
        """Without the closing tokens, which take no room in the context."""
        return [*map(tokenizer.frame.unclosed, tokenizer.encode_batch(texts))]

    def _encode_prompts(self, prompts: list[str]) -> list[list[int]]:
        rows = self._encode(("" if is_blank(text) else text for text in prompts), "Prompt")
        return [[*row, *self.tokenizer.frame.closing] for row in rows]

    def start_continuations(
        self,
        prompts: list[str],
        stop: Stops,
        search: Mapping[str, Any],
        constraints: Mapping[str, Any],
    ) -> list[list[Completion]]:
        """`generate`, yet to be written: each prompt's `num_return_sequences` completions."""
        options, stops = with_usual_limit(self._one_beam(search)), checked_stops(stop)
        frame, rows, found = self.tokenizer.frame, self._encode_prompts(prompts), {}
        decoder = self.host_decoder()
        # A row's noise follows its place in this order, as in a search inside the model.
        for place, index in enumerate(sorted(range(len(rows)), key=lambda i: -len(rows[i]))):
            ids = [x for x in frame.unclosed(rows[index]) if x != self.tokenizer.pad_id]
            has_words = bool({*ids} - {*frame.opening, *frame.closing})
            if not has_words and format_rule(constraints.get("response_format")):
                problem = "is blank, so its continuation cannot have the `response_format`."
                raise InputError("Prompt", index, problem)
            prompt = Prompt(ids if has_words else [], self.tokenizer.continuation)
            found[index] = [
                Completion(decoder, prompt, own, stops, constraints)
                for own in options_of_samples(options, place)
            ]
        return [found[index] for index in range(len(rows))]

    def start_replies(
        self,
        messages: Messages,
        stop: Stops,
        search: Mapping[str, Any],
        constraints: Mapping[str, Any],
    ) -> list[Completion]:
        """`chat`, yet to be written: one completion for each of `num_return_sequences`."""
        prompt = self._conversation(messages, constraints)
        options = self._within_context(prompt, self._one_beam(search))
        # A plain reply just ends where the context is full, as with beams.
        if constraints and options.min_new_tokens > options.max_new_tokens:
            raise ConversationTooLongError(
                f"The conversation leaves room for {options.max_new_tokens:,} tokens, which is "
                "less than `min_new_tokens`."
            )
        decoder, stops = self.host_decoder(), checked_stops(stop)
        each = options_of_samples(options, 0)
        return [Completion(decoder, prompt, own, stops, constraints) for own in each]

    def chat_opening(self) -> list[int]:
        """The tokens that its chat template puts before any first question, such as a persona."""
        try:
            first, second = (self._conversation(text, {}).ids for text in ("A", "1"))
        except ValueError:  # The template needs more than a question.
            return []
        return first[: next((i for i, x in enumerate(second) if first[i : i + 1] != [x]), 0)]

    def _one_beam(self, search: Mapping[str, Any]) -> SearchOptions:
        if (search.get("num_beams") or 1) != 1:
            raise ValueError("A reply that is written a token at a time needs `num_beams` to be 1.")
        return self._options({**search, "num_beams": 1})

    def _conversation(self, messages: Messages, arguments: Mapping[str, Any]) -> Prompt:
        """`arguments` are `ChatArguments`."""
        tokenizer, tools = self.tokenizer, arguments.get("tools")
        chat = ChatFormat(tokenizer, template_variables(arguments))
        parallel = arguments.get("parallel_tool_calls")
        choice = checked_choice(tools, arguments.get("tool_choice"), parallel)
        goes_on = bool(arguments.get("continue_final_message"))
        checked, shown = self._for_template(chat, messages, tools)
        most_characters = self.max_length * MAX_CHARACTERS_PER_TOKEN
        text = chat.guarded_prompt(checked, shown, goes_on, most_characters)
        ids = [x for x in chat.encode(text) if x != tokenizer.pad_id]  # No network reads it.
        if goes_on and choice.functions:
            raise ValueError('With `continue_final_message`, `tool_choice` must be "none".')

        begun = checked[-1]["content"] if goes_on else ""
        thinking = thinking_so_far(chat, text, begun, arguments)
        may_think = thinking is not None
        tags = chat.special_ids(OPENING + CLOSING) if may_think else ()
        calling = None
        if choice.functions:
            calling = choice, (syntax := call_syntax(chat, choice.is_forced))
            tags += chat.special_ids("".join(filter(None, syntax)))
        decode = tokenizer.continuation if goes_on or may_think else tokenizer.decode
        begun = after_thinking(begun) if thinking is None else thinking
        return Prompt(ids, decoding_tags(tokenizer, decode, tags), begun, calling, may_think, tags)

    def _for_template(
        self, chat: ChatFormat, messages: Any, tools: Any
    ) -> tuple[list[Message], Any]:
        """The messages and the tools, in the form that the template can show."""
        if isinstance(messages, str):
            messages = [{"role": "user", "content": messages}]
        checked = checked_messages(messages, "The conversation")
        contents = as_texts(message["content"] for message in checked)
        self._check_characters(contents, "Message", self.max_input_length)
        return for_template(chat, checked, tools)

    def _within_context(self, prompt: Prompt, options: SearchOptions) -> SearchOptions:
        """With a limit for which the context has room."""
        usual = USUAL_TOKENS_WITH_THINKING if prompt.may_think else USUAL_REPLY_TOKENS
        wanted = options.max_new_tokens or max(usual, options.min_new_tokens + 1)
        room = self.max_length - len(prompt.ids)
        if room < (needed := min(wanted, USUAL_REPLY_TOKENS, max(self.max_length // 4, 1))):
            raise ConversationTooLongError(
                f"The conversation has {len(prompt.ids):,} tokens, but the model reads at most "
                f"{self.max_length:,}, and {needed:,} are kept for its reply. Shorten it."
            )
        limited: SearchOptions = options._replace(max_new_tokens=min(wanted, room))
        return limited


def with_usual_limit(options: SearchOptions) -> SearchOptions:
    """With the `max_new_tokens` of a continuation, unless it has one."""
    usual = max(USUAL_NEW_TOKENS, options.min_new_tokens + 1)
    limited: SearchOptions = options._replace(max_new_tokens=options.max_new_tokens or usual)
    return limited
