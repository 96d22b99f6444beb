"""From a caller's prompts, conversation and options to drafts, for Python and for the server."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from keras_xformer.data.batching import PADDING, pad
from keras_xformer.data.conversations import Message, checked_messages
from keras_xformer.generation.chat import ChatFormat, ConversationTooLongError
from keras_xformer.generation.grammars import format_rule
from keras_xformer.generation.options import USUAL_NEW_TOKENS, SearchOptions
from keras_xformer.generation.streaming import checked_stops, token_runs
from keras_xformer.generation.tools import call_syntax, checked_choice, for_template
from keras_xformer.inputs.subwords import is_blank
from keras_xformer.inputs.texts import InputError, as_texts
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.lazy_numpy import Floats
from keras_xformer.tasks.drafts import Draft, Prompt
from keras_xformer.tasks.methods import MAX_CHARACTERS_PER_TOKEN
from keras_xformer.tasks.searching import SearchMethods

USUAL_REPLY_TOKENS = 512

Stops = str | Sequence[str] | None
Messages = str | Sequence[Message]


class DraftingMethods(SearchMethods):
    """The part of `GenerationMethods` that goes a token at a time."""

    def next_logits(self, input_ids: Sequence[Sequence[int]], cache: Any) -> Floats:
        """The logits of each text's next token, as `(rows, vocabulary)`.

        Args:
            input_ids: The whole texts so far, of 1 to `max_length` tokens each.
            cache: From `new_cache`, with a row for each text. It is brought up to date, and what it
                holds is not read again.
        """
        self._padded_ids(input_ids)
        frame, rows = self.tokenizer.frame, []
        for given in input_ids:
            row = [int(token) for token in given if token != self.tokenizer.pad_id]
            row = row[:-1] if row and row[-1] in frame.closing else row
            if not {*row} - {*frame.opening, *frame.closing} or len(row) > self.max_length:
                raise ValueError(f"Each text must have 1 to {self.max_length:,} tokens.")
            rows.append([*row, *frame.closing])
        if len(rows) != len(cache):
            raise ValueError(f"There are {len(rows)} texts, but the cache has {len(cache)} rows.")
        return self._next_logits(rows, cache)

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

    # Each form of the model has these in its own way. Their rows are inside the tokenizer's frame.

    @property
    def _gives_logits(self) -> bool:
        return True

    def _next_logits(self, rows: list[list[int]], cache: Any) -> Floats:
        raise NotImplementedError

    def _likeliest(self, rows: list[list[int]], cache: Any, may_end: bool) -> list[int] | None:
        """Each row's best token, or None if there is no quicker way than by its logits."""
        return None

    def _continuation_drafts(
        self,
        prompts: list[str],
        stop: Stops,
        search: Mapping[str, Any],
        steering: Mapping[str, Any],
    ) -> list[list[Draft]]:
        """For each prompt, one for each of its `num_return_sequences`."""
        options, stops = with_usual_limit(self._one_beam(search)), checked_stops(stop)
        frame, rows, drafts = self.tokenizer.frame, self._encode_prompts(prompts), {}
        # A row's noise follows its place in this order, as in `generate`.
        for place, index in enumerate(sorted(range(len(rows)), key=lambda i: -len(rows[i]))):
            words = {*rows[index]} - {*frame.opening, *frame.closing, self.tokenizer.pad_id}
            if not words and format_rule(steering.get("response_format")):
                problem = "is blank, so its continuation cannot have the `response_format`."
                raise InputError("Prompt", index, problem)
            prompt = Prompt(
                frame.unclosed(rows[index]) if words else [], self.tokenizer.continuation
            )
            own = options._replace(first_row=options.first_row + place)
            drafts[index] = self._drafts(prompt, own, stops, steering)
        return [drafts[index] for index in range(len(rows))]

    def _chat_drafts(
        self,
        messages: Messages,
        stop: Stops,
        search: Mapping[str, Any],
        steering: Mapping[str, Any],
    ) -> list[Draft]:
        """One for each of `num_return_sequences`."""
        prompt = self._conversation(messages, steering)
        options = self._within_context(prompt.ids, self._one_beam(search))
        if options.min_new_tokens > options.max_new_tokens:
            raise ConversationTooLongError(
                f"The conversation leaves room for {options.max_new_tokens:,} tokens, which is "
                "less than `min_new_tokens`."
            )
        return self._drafts(prompt, options, checked_stops(stop), steering)

    def _one_beam(self, search: Mapping[str, Any]) -> SearchOptions:
        if (search.get("num_beams") or 1) != 1:
            raise ValueError("A reply that is written a token at a time needs `num_beams` to be 1.")
        return self._options({**search, "num_beams": 1})

    def _drafts(
        self, prompt: Prompt, options: SearchOptions, stops: list[str], steering: Mapping[str, Any]
    ) -> list[Draft]:
        count = options.num_return_sequences
        rows = range(options.first_row * count, (options.first_row + 1) * count)
        each = (options._replace(num_return_sequences=1, first_row=row) for row in rows)
        return [Draft(self, prompt, own, stops, steering) for own in each]

    def _conversation(self, messages: Messages, steering: Mapping[str, Any]) -> Prompt:
        chat, tools = ChatFormat(self.tokenizer), steering.get("tools")
        choice = checked_choice(tools, steering.get("tool_choice"))
        goes_on = bool(steering.get("continue_final_message"))
        checked, shown = self._for_template(chat, messages, tools)
        ids = chat.prompt_ids(checked, shown, goes_on, self.max_length * MAX_CHARACTERS_PER_TOKEN)
        if goes_on and choice.functions:
            raise ValueError('With `continue_final_message`, `tool_choice` must be "none".')
        if goes_on:
            return Prompt(ids, self.tokenizer.continuation, begun=checked[-1]["content"])
        calling = (choice, call_syntax(chat, choice.is_forced)) if choice.functions else None
        return Prompt(ids, self.tokenizer.decode, tools=calling)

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

    def _within_context(self, prompt: list[int], options: SearchOptions) -> SearchOptions:
        """With a limit for which the context has room."""
        wanted = options.max_new_tokens or max(USUAL_REPLY_TOKENS, options.min_new_tokens + 1)
        room = self.max_length - len(prompt)
        if room < (needed := min(wanted, USUAL_REPLY_TOKENS, max(self.max_length // 4, 1))):
            raise ConversationTooLongError(
                f"The conversation has {len(prompt):,} tokens, but the model reads at most "
                f"{self.max_length:,}, and {needed:,} are kept for its reply. Shorten it."
            )
        limited: SearchOptions = options._replace(max_new_tokens=min(wanted, room))
        return limited

    def _token_runs(
        self, prompt: list[int], options: SearchOptions
    ) -> Iterator[tuple[list[int], bool]]:
        """`token_runs`, by the model's own search."""

        def search(ids: list[int], step: SearchOptions, cache: Any) -> tuple[list[int], Any]:
            ids = [*ids, *self.tokenizer.frame.closing]
            outputs = self._search(pad([ids], value=PADDING), step, cache)
            found = self._content(outputs["sequences"][0, : step.max_new_tokens].tolist())
            return found, outputs.get("next_cache")

        cache = self._take_cache()
        try:
            yield from token_runs(search, prompt, options, cache)
        finally:
            self._keep_cache(cache)


def with_usual_limit(options: SearchOptions) -> SearchOptions:
    """With the `max_new_tokens` of a continuation, unless it has one."""
    usual = max(USUAL_NEW_TOKENS, options.min_new_tokens + 1)
    limited: SearchOptions = options._replace(max_new_tokens=options.max_new_tokens or usual)
    return limited
