"""Generation: continuing a text, and chat."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Unpack, overload

from keras_xformer._progress import counted, remark, shows_progress
from keras_xformer._turns import is_taking_turns
from keras_xformer.data.batching import PADDING, check_batch_size, is_token, pad
from keras_xformer.data.conversations import checked_conversation
from keras_xformer.data.in_memory import as_rows, check_column, peeked
from keras_xformer.data.lines import InputFile, in_runs
from keras_xformer.generation.adapting import for_template
from keras_xformer.generation.chat import ChatFormat
from keras_xformer.generation.completion import Completion, steps_alone, write_all
from keras_xformer.generation.options import USUAL_NEW_TOKENS, SearchArguments, SearchOptions
from keras_xformer.generation.replies import ChatArguments, ConstraintArguments, Reply
from keras_xformer.generation.streaming import before_stop, checked_stops
from keras_xformer.generation.thinking import Thinking, template_variables
from keras_xformer.generation.tools import checked_choice
from keras_xformer.inputs.texts import as_texts, counting_from, current_truncation
from keras_xformer.lazy_numpy import Floats, Ids, Sequences, np
from keras_xformer.tasks.limits import SEARCH_TOKENS_IN_TURN
from keras_xformer.tasks.processor import Progress
from keras_xformer.tasks.prompting import Messages, PromptMethods, Stops, with_usual_limit
from keras_xformer.tasks.searching import PlainArguments, Scored
from keras_xformer.tasks.text_methods import batches

MAX_PROMPT_LENGTH = 100_000
_WINDOWS_AT_ONCE = 1024
_MAX_PADDING = 320

_SCORING = SearchOptions(max_new_tokens=1, length_penalty=0.0, score_input=1)


class Continuation(Scored):
    """A continuation and its score: its log-probability divided by the length penalty.

    It unpacks as `(text, score)`.

    Attributes:
        finish_reason: `"length"` if it was cut at `max_new_tokens`, and else `"stop"`.
    """


class _Unstreamed(SearchArguments, total=False):
    stop: Stops
    stream: Literal[False]


class _PlainChat(_Unstreamed, ChatArguments): ...


class _GenerateArguments(SearchArguments, ConstraintArguments): ...


class _AllChatArguments(SearchArguments, ChatArguments): ...


class _Plain(_Unstreamed, ConstraintArguments, PlainArguments): ...


class GenerationMethods(PromptMethods):
    """For a `LanguageModel` and its exports."""

    task = main_method = "generate"

    @property
    def max_input_length(self) -> int:
        return MAX_PROMPT_LENGTH

    @overload
    def generate(
        self, prompts: Iterable[str], *, stream: Literal[True], **options: Any
    ) -> Iterator[Reply]: ...
    @overload
    def generate(
        self, prompts: Iterable[str], *, num_return_sequences: int, **options: Any
    ) -> Any: ...
    @overload
    def generate(self, prompts: Iterable[str], **options: Unpack[_Plain]) -> list[Reply]: ...
    @overload
    def generate(
        self, prompts: Iterable[str], *, return_scores: Literal[True], **options: Any
    ) -> list[Continuation]: ...
    @overload
    def generate(self, prompts: Iterable[str], *, stream: bool, **options: Any) -> Any: ...
    @overload
    def generate(self, prompts: Iterable[str], *, return_scores: bool, **options: Any) -> Any: ...
    @shows_progress("Generating")  # type: ignore[misc]
    def generate(
        self,
        prompts: Iterable[str],
        *,
        stop: Stops = None,
        stream: bool = False,
        batch_size: int = 32,
        return_scores: bool = False,
        progress: Progress = None,
        **options: Unpack[_GenerateArguments],
    ) -> Any:
        """Continue each prompt, and return the continuations. A blank prompt gives a blank one.

        Each token is chosen from the `max_length` tokens before it, at most. A continuation is a
        `Reply`: a string whose `finish_reason` is `"length"` if it was cut at `max_new_tokens`.

        Args:
            prompts: Texts of at most `max_length` tokens, which are continued as they are given.
            stop: A continuation is cut just before the first of these strings. Its score is still
                that of the whole.
            stream: Whether to return an iterator over the pieces of one prompt's continuation.
                They join to exactly what would be returned otherwise.
            batch_size: The most prompts continued at once. It does not change the result.
            return_scores: Whether to return a `Continuation` in place of each string.
            progress: Called with the number of prompts in each finished batch.
            **options: Such as `temperature` and `seed`. `max_new_tokens` is 100 by default.
                It also takes `ConstraintArguments`, such as `logprobs`.
        """
        prompts = as_texts([prompts] if stream and isinstance(prompts, str) else prompts)
        search, constraints = _apart(options, ConstraintArguments)
        if constraints and return_scores:
            raise ValueError(f"`return_scores` does not go with `{min(constraints)}`.")
        chosen, stops = self._options(search), checked_stops(stop)
        if stream:
            _check_streams(len(prompts), chosen, constraints)
            ((completion,),) = self.start_continuations(prompts, stop, search, constraints)
            return _stream(completion)
        if constraints or (self._prefers_host and chosen.num_beams == 1 and not return_scores):
            by_prompt = self.start_continuations(prompts, stop, search, constraints)
            rows = [own[0].prompt for own in by_prompt]
            for indices, _ in self._search_batches(rows, chosen, batch_size, progress):
                batch = [x for index in indices for x in by_prompt[index] if not x.finish_reason]
                _show_tokens(batch)
                write_all(by_prompt[0][0].decoder, batch)
            return [*map(_replies, by_prompt)]

        limit = with_usual_limit(chosen).max_new_tokens

        def result(ids: list[int], score: float) -> Continuation | Reply:
            text, reason = self._text_and_reason(ids, self.tokenizer.continuation, stops, limit)
            if return_scores:
                return Continuation(text, score, reason)
            return Reply(text, finish_reason=reason)

        rows = self._encode_prompts(prompts)
        return self._search_texts(rows, chosen, result, batch_size, progress)

    @overload
    def chat(
        self, messages: Messages, *, stream: Literal[True], **options: Any
    ) -> Iterator[Reply]: ...
    @overload
    def chat(self, messages: Messages, *, num_return_sequences: int, **options: Any) -> Any: ...
    @overload
    def chat(self, messages: Messages, **options: Unpack[_PlainChat]) -> Reply: ...
    @overload
    def chat(self, messages: Messages, *, stream: bool, **options: Any) -> Any: ...
    @shows_progress("Replying")  # type: ignore[misc]
    def chat(
        self,
        messages: Messages,
        *,
        stream: bool = False,
        stop: Stops = None,
        **options: Unpack[_AllChatArguments],
    ) -> Any:
        """The assistant's reply, up to the end of its turn. The model needs a chat template.

        It is a `Reply`, whose `finish_reason` is `"length"` if it was cut before that. A reasoning
        model's thinking is in its `reasoning_content`.

        Args:
            messages: The conversation so far, like `[{"role": "user", "content": "Hello"}]`. One
                string is a user's message. Special tokens that a message spells stay text.
            stream: Whether to return an iterator over the pieces of the reply.
            stop: As for `generate`.
            **options: As for `generate`, but `max_new_tokens` is 512 by default, or 4,096 with
                thinking, and never more than the context has room for. It also takes
                `ChatArguments`, such as `tools`, `response_format` or `reasoning_effort`.
        """
        search, constraints = _apart(options, ChatArguments)
        chosen, stops = self._options(search), checked_stops(stop)
        if stream:
            _check_streams(1, chosen, constraints)
            return _stream(self.start_replies(messages, stop, search, constraints)[0])
        if constraints or (self._prefers_host and chosen.num_beams == 1):
            completions = self.start_replies(messages, stop, search, constraints)
            _show_tokens(completions)
            if completions[1:]:
                write_all(completions[0].decoder, completions)
            else:
                for _ in steps_alone(completions[0]):
                    pass
            return _replies(completions)
        prompt = self._conversation(messages, {})
        chosen = self._within_context(prompt, chosen)

        def result(ids: list[int], score: float) -> Reply:
            decode, thought = prompt.decode, ""
            if prompt.may_think:
                thinking = Thinking(self.tokenizer, decode, prompt.begun)
                thinking.read(tokens := self._content(ids), is_last=True)
                decode, thought = thinking.answer, thinking.more(tokens, is_last=True)
            text, reason = self._text_and_reason(ids, decode, stops, chosen.max_new_tokens)
            return Reply(text, finish_reason=reason, reasoning_content=thought)

        return self._search_texts([[*prompt.ids, *self.tokenizer.frame.closing]], chosen, result)[0]

    def chat_prompt(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        continue_final_message: bool = False,
        reasoning_effort: str | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> str:
        """The text that `chat` continues."""
        checked_choice(tools, None)
        given = {"reasoning_effort": reasoning_effort, "chat_template_kwargs": chat_template_kwargs}
        chat = ChatFormat(self.tokenizer, template_variables(given))
        return chat.prompt(*self._for_template(chat, messages, tools), continue_final_message)

    def generate_ids(
        self, input_ids: Any, **options: Unpack[SearchArguments]
    ) -> tuple[Sequences, Floats]:
        """Continue one batch of token ids. Returns the new ids, padded, and their scores."""
        return self._search_ids(input_ids, options)

    @shows_progress("Scoring")
    def score(
        self, texts: Iterable[Any], *, batch_size: int = 64, progress: Progress = None
    ) -> dict[str, float]:
        """The mean cross-entropy per token, `loss`, and its exponential, `perplexity`.

        Each text, or `TextFile`, is read in consecutive windows of `max_length` tokens, and every
        token but its first is predicted once. Of conversations, the assistant's replies are scored.
        """
        check_column(texts, needs_order=False)
        first, examples = peeked(as_rows(texts))
        if are_conversations(first):
            turns = ((ids, reply) for ids, replies in self._turns(examples) for reply in replies)
            runs = (([ids[: reply.stop]], reply.start) for ids, reply in turns)
        else:
            runs = ((rows, 1) for rows in in_runs(self._windows(examples), _WINDOWS_AT_ONCE))
        total, count = 0.0, 0
        check_batch_size(batch_size)
        batch_size = min(batch_size, self._texts_at_once(self.max_length + 2, _SCORING))
        for rows, start in counted(runs, unit="windows", size=lambda run: len(run[0])):
            count += sum(len(row) - start for row in rows)
            closed = [[*row, *self.tokenizer.frame.closing] for row in rows]
            for _, ids in batches(closed, batch_size, progress):
                scores = self._search(ids, _SCORING._replace(score_input=start))["scores"]
                total -= float(scores.sum(dtype=np.float64))
        if not count:
            raise ValueError("There is no text of two tokens or more to score.")
        return {"loss": total / count, "perplexity": math.exp(total / count)}

    def _checked_ids(self, input_ids: Any) -> Ids:
        """A caller's prompts, which must fit the context like those given as text."""
        ids, frame = self._padded_ids(input_ids), self.tokenizer.frame
        if ids.shape[1] <= self.max_length:
            return ids
        rows, pad_id = [], self.tokenizer.pad_id
        for index, row in enumerate(ids):
            read = [token for token in row[is_token(row)].tolist() if token != pad_id]
            length = len(read) - (bool(read) and read[-1] in frame.closing)
            if length > self.max_length:
                if not (truncation := current_truncation()):
                    raise self._too_long("Row", index, f"{length:,} tokens", self.max_length)
                truncation.count += 1
                read = frame.cut(read, self.max_length + len(read) - length, keeps_end=True)
            rows.append(read)
        return pad(rows, value=PADDING)

    def _search_batch_size(self, batch_size: int, longest: int, options: SearchOptions) -> int:
        """Each beam or sample has a KV cache of the whole prompt, which a server must bound."""
        width = max(options.num_beams, options.num_return_sequences)
        length = longest - len(self.tokenizer.frame.closing)
        if is_taking_turns() and width > 1 and width * length > SEARCH_TOKENS_IN_TURN:
            raise ValueError(
                f"{width} beams or samples of a prompt of {length:,} tokens are more than the "
                f"{SEARCH_TOKENS_IN_TURN:,} tokens that a search holds on a server. Lower "
                "`num_beams` or `num_return_sequences`, or shorten the prompt."
            )
        return super()._search_batch_size(batch_size, longest, options)

    def _length_spread(self, longest: int, options: SearchOptions) -> float:
        """A shorter prompt saves its own steps, and pays for the cache of the longest.

        In a search inside the model, each token of the difference also takes a step.
        """
        if self._prefers_host:
            return _MAX_PADDING
        return min((options.max_new_tokens or USUAL_NEW_TOKENS) // 2, _MAX_PADDING)

    def _encode_whole(self, documents: list[str]) -> list[list[int]]:
        """Whatever their length."""
        rows = self.tokenizer.encode_batch(documents)
        self._note_unspelled(self.tokenizer, documents, rows)
        return rows

    def _windows(self, documents: Iterable[str | InputFile]) -> Iterator[list[int]]:
        """Each begins with the last token of the one before."""
        size, frame = self.max_length, self.tokenizer.frame
        for index, document in enumerate(documents):
            ids = list(frame.opening)
            for text in document.blocks() if isinstance(document, InputFile) else [document]:
                with counting_from(index):
                    ids += frame.unclosed(self._encode_whole([text])[0])[len(frame.opening) :]
                whole = max(len(ids) - 1, 0) // size * size
                yield from (ids[start : start + size + 1] for start in range(0, whole, size))
                ids = ids[whole:]
            if ids[1:]:
                yield ids

    def _turns(self, conversations: Iterable[Any]) -> Iterator[tuple[list[int], list[range]]]:
        """Each conversation's ids, and where its replies are."""
        chat = ChatFormat(self.tokenizer)
        for number, conversation in enumerate(conversations, 1):
            name = f"Conversation {number}"
            messages, tools = checked_conversation(conversation, name)
            try:
                checked_choice(tools, None)
                ids, replies = chat.turns(*for_template(chat, messages, tools))
            except ValueError as error:
                raise ValueError(f"{name}: {error}") from error
            if replies[-1].stop > self.max_length:
                raise ValueError(
                    f"{name} has {len(ids):,} tokens, but the model reads {self.max_length:,}."
                )
            yield ids[: replies[-1].stop], replies

    def _text_and_reason(
        self, ids: list[int], decode: Callable[[list[int]], str], stops: list[str], limit: int
    ) -> tuple[str, Literal["stop", "length"]]:
        """The text of a row of `sequences`, and why it ends."""
        tokens = self._content(ids)
        text = before_stop(whole := decode(tokens), stops)
        return text, "length" if len(tokens) >= limit and text == whole else "stop"


def _apart(options: Mapping[str, Any], kind: type) -> tuple[dict[str, Any], dict[str, Any]]:
    """The search options, and those of the arguments of this kind that are given."""
    names = kind.__annotations__
    search = {name: value for name, value in options.items() if name not in names}
    return search, {k: v for k, v in options.items() if k in names and v is not None}


def _check_streams(prompts: int, options: SearchOptions, constraints: Mapping[str, Any]) -> None:
    """A constraint sets a model's own beams aside, with or without a stream."""
    has_beams = options.num_beams > 1 and not constraints
    if prompts != 1 or has_beams or options.num_return_sequences > 1:
        raise ValueError("A stream takes one prompt, with one beam and one sequence.")


def _stream(completion: Completion) -> Iterator[Reply]:
    """The last piece has the `finish_reason`. A blank prompt has no piece."""
    for _ in steps_alone(completion):
        piece = completion.take()
        if piece or piece.reasoning_content or piece.logprobs or piece.finish_reason:
            yield piece


def _show_tokens(batch: list[Completion]) -> None:
    """One batch may take minutes, in which the bar's count of prompts stands still."""
    remark(lambda: f"token {max((len(x.new) for x in batch), default=0):,}")


def _replies(completions: list[Completion]) -> Any:
    """One prompt's reply, or a list of several."""
    replies = [completion.take() for completion in completions]
    return replies if replies[1:] else replies[0]


def are_conversations(examples: Sequence[Any]) -> bool:
    """Whether the examples are lists of messages, and not texts."""
    if not (len(examples) > 0 and isinstance(first := examples[0], list | tuple | dict)):
        return False
    if isinstance(first, dict) and "text" in first and "messages" not in first:
        return False  # A table's row, which is refused as no text.
    is_row_of_texts = not isinstance(first, dict) and first and isinstance(first[0], str)
    return not is_row_of_texts
