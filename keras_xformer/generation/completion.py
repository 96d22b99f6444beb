"""A sequence as text: with stop strings, thinking, a grammar, tool calls and log-probabilities."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from keras_xformer.generation.call_syntax import CallSyntax
from keras_xformer.generation.decoder import NEEDS_LOGITS, Decoder
from keras_xformer.generation.grammars import Matcher, format_rule, reply_grammar
from keras_xformer.generation.loop import run, step
from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.processors import add_biases, checked_biases, log_sum_exp
from keras_xformer.generation.replies import Reply, TokenLogprob
from keras_xformer.generation.sequences import TokenSequence
from keras_xformer.generation.speculation import MAX_GUESSES
from keras_xformer.generation.streaming import SettledText
from keras_xformer.generation.thinking import Thinking
from keras_xformer.generation.token_bytes import token_bytes
from keras_xformer.generation.tools import Calling, ToolCall, ToolChoice
from keras_xformer.lazy_numpy import Floats, np

MAX_TOP_LOGPROBS = 20


class Prompt(NamedTuple):
    """What a reply goes on from, and how its tokens become text."""

    ids: list[int]
    decode: Callable[[list[int]], str]
    begun: str = ""  # The part of the reply that the prompt holds.
    tools: tuple[ToolChoice, CallSyntax] | None = None
    may_think: bool = False  # Then `begun` is empty, or thinking that has not ended.
    tags: tuple[int, ...] = ()  # The special tokens that `decode` writes.


class Completion(TokenSequence):
    """One reply in the making. `take` gives what has been written of it.

    Args:
        decoder: The model.
        prompt: If it holds no token, the reply is blank, and finished from the start.
        options: With one beam, and with `max_new_tokens` set.
        stops: Strings at which the reply is cut.
        constraints: `ConstraintArguments`.
    """

    def __init__(
        self,
        decoder: Decoder,
        prompt: Prompt,
        options: SearchOptions,
        stops: list[str],
        constraints: Mapping[str, Any],
    ) -> None:
        super().__init__(decoder, prompt.ids, options)
        tokenizer = decoder.tokenizer
        self._biases = checked_biases(constraints, len(tokenizer))
        self._top_logprobs = _checked_top_logprobs(constraints)
        rule = format_rule(constraints.get("response_format"))
        self._calling = calling = Calling(*prompt.tools, rule) if prompt.tools else None
        rules = calling.rules() if calling else rule and f"answer: {rule}"
        grammar = rules and reply_grammar(rules, prompt.may_think)
        self._is_constrained = bool(grammar or any(self._biases) or self._top_logprobs is not None)
        if self._is_constrained and not decoder.gives_logits:
            raise ValueError(f"This export gives no logits to constrain a reply by. {NEEDS_LOGITS}")
        self.needs_exact_logits |= self._is_constrained
        self._matcher = Matcher(tokenizer, grammar, prompt.begun, prompt.tags) if grammar else None
        self._thinking, decode = None, prompt.decode
        if prompt.may_think:
            self._thinking = Thinking(tokenizer, decode, prompt.begun)
            decode = self._thinking.answer
        self._text = SettledText(
            tokenizer, decode, stops, calling.start_of_call if calling else None
        )
        self._has_stops, self._content = bool(stops), list[int]()
        self._written, self._sent, self._content_sent = "", 0, 0
        self._logprobs: list[TokenLogprob] = []
        self._logprobs_sent = 0

    @property
    def reasoning_tokens(self) -> int:
        """How many of the new tokens are thinking, with its tags."""
        return self._thinking.token_count if self._thinking else 0

    def add(self, token: int) -> None:
        super().add(token)
        tokenizer = self.decoder.tokenizer
        if token != tokenizer.pad_id and token not in tokenizer.end_ids:
            self._content.append(token)
        if self._thinking:
            self._thinking.read(self._content, self.finish_reason is not None)
        if self._has_stops or self.finish_reason:
            self._written += self._text.more(self._content, self.finish_reason is not None)
        if self._text.has_stopped:
            self.finish_reason = "stop"

    def take(self) -> Reply:
        """The piece of the reply that has settled since the last call, which may be empty."""
        if not (self._has_stops or self.finish_reason):
            self._written += self._text.more(self._content, False)
        text, self._sent = self._written[self._sent :], len(self._written)
        content, calls = self._apart_from_call() if self._calling else (text, [])
        if calls and self.new[-1] in self.decoder.tokenizer.end_ids:
            self.finish_reason = "tool_calls"
        is_last = self.finish_reason is not None
        thought = self._thinking.more(self._content, is_last) if self._thinking else ""
        return Reply(text, content, calls, self._new_logprobs(), self.finish_reason, thought)

    def _new_logprobs(self) -> list[TokenLogprob]:
        """Those of the answer's tokens that have not been taken yet."""
        if self._thinking and self._thinking.answer_start is None:
            return []
        start = max(self._logprobs_sent, self.reasoning_tokens)
        self._logprobs_sent = len(self._logprobs)
        return self._logprobs[start:]

    def _forced_guess(self) -> list[int]:
        return self._matcher.forced()[:MAX_GUESSES] if self._matcher else []

    def _next_token(self, logits: Floats) -> int:
        if not self._is_constrained:
            return super()._next_token(logits)
        biased = logits.copy()
        add_biases(biased, self.new, self._biases)
        if self._matcher:
            token = self._chosen(biased, self._matcher.allowed())
        else:
            token = super()._next_token(biased)
        if token not in self.decoder.tokenizer.end_ids:
            if self._matcher:
                self._matcher.add(token)
            if self._top_logprobs is not None:
                self._logprobs.append(self._logprob(token, logits, self._top_logprobs))
        return token

    def _apart_from_call(self) -> tuple[str, list[ToolCall]]:
        """What is now certain to be content and, in the end, the calls."""
        calling, written = self._calling, self._written
        assert calling is not None
        is_whole, sent = self.finish_reason is not None, self._content_sent
        self._content_sent = max(calling.end_of_content(written, is_whole), sent)
        return written[sent : self._content_sent], calling.calls(written) if is_whole else []

    def _logprob(self, token: int, logits: Floats, count: int) -> TokenLogprob:
        tokenizer = self.decoder.tokenizer
        scores, spellings = logits - log_sum_exp(logits), token_bytes(tokenizer)

        def entry(index: int) -> TokenLogprob:
            text = spellings[index].decode(errors="backslashreplace") or tokenizer.piece(index)
            return TokenLogprob(text, float(scores[index]), spellings[index])

        best = np.argpartition(-scores, min(count, len(scores) - 1))[:count]
        return entry(token)._replace(top_logprobs=[*map(entry, best[np.argsort(-scores[best])])])


def _checked_top_logprobs(constraints: Mapping[str, Any]) -> int | None:
    """How many of the likeliest tokens are listed, or None for no log-probabilities at all."""
    wanted, count = constraints.get("logprobs"), constraints.get("top_logprobs")
    if wanted is None or wanted is False:
        if count:
            raise ValueError("`top_logprobs` needs `logprobs` to be true.")
        return None
    if count is None:
        count = 0 if wanted is True else wanted
    if not (isinstance(count, int) and 0 <= count <= MAX_TOP_LOGPROBS):
        raise ValueError(f"`logprobs` can list 0 to {MAX_TOP_LOGPROBS} tokens, not {count!r:.20}.")
    return count


def steps_alone(completion: Completion) -> Iterator[None]:
    """Write it to its end, with the cache that the model keeps. Pauses after each step."""
    decoder = completion.decoder
    if completion.finish_reason:
        return
    if decoder.gives_logits:
        with decoder.kept_cache(completion.prompt) as cache:
            while not completion.finish_reason:
                step(decoder, [completion], cache)
                yield
    else:
        for tokens in decoder.search(completion.prompt, completion.options):
            for token in tokens:
                if not completion.finish_reason:
                    completion.add(token)
            yield
            if completion.finish_reason:
                return


def write_all(decoder: Decoder, completions: list[Completion]) -> None:
    """Write them to their ends: in one batch, or one by one if the model gives no logits."""
    if decoder.gives_logits:
        run(decoder, completions)
        return
    for completion in completions:
        for _ in steps_alone(completion):
            pass
