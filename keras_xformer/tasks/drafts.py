"""Replies that are written a token at a time, alone or as the rows of a server's batch."""

import secrets
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from keras_xformer.generation.grammars import Matcher, format_rule
from keras_xformer.generation.options import SearchOptions
from keras_xformer.generation.replies import FinishReason, Reply, TokenLogprob
from keras_xformer.generation.streaming import SettledText
from keras_xformer.generation.token_bytes import token_bytes
from keras_xformer.generation.tools import Calling, CallSyntax, ToolCall, ToolChoice
from keras_xformer.lazy_numpy import Floats, np
from keras_xformer.tasks.choosing import biased, checked_biases, choose, log_softmax
from keras_xformer.tasks.limits import window_hop

MAX_TOP_LOGPROBS = 20


class Prompt(NamedTuple):
    """What a reply goes on from, and how its tokens become text."""

    ids: list[int]
    decode: Callable[[list[int]], str]
    begun: str = ""  # The part of the reply that the caller wrote.
    tools: tuple[ToolChoice, CallSyntax] | None = None


class Draft:
    """One reply in the making. `advance` gives it its next token.

    Args:
        model: A `LanguageModel` or its export.
        prompt: If it holds no token, the reply is blank, and finished from the start.
        options: With one beam, and with `max_new_tokens` set.
        stops: Strings at which the reply is cut.
        steering: `SteeringArguments`.
    """

    def __init__(
        self,
        model: Any,
        prompt: Prompt,
        options: SearchOptions,
        stops: list[str],
        steering: Mapping[str, Any],
    ) -> None:
        self.model, self.prompt, self.options = model, prompt, options
        self.new: list[int] = []
        self.finish_reason: FinishReason | None = None if prompt.ids else "stop"
        self._biases = checked_biases(steering, len(model.tokenizer))
        self._top_logprobs = _checked_top_logprobs(steering)
        rule = format_rule(steering.get("response_format"))
        self._calling = calling = Calling(*prompt.tools, rule) if prompt.tools else None
        grammar = calling.grammar() if calling else rule and f"start: {rule}"
        self.is_steered = bool(grammar or any(self._biases) or self._top_logprobs is not None)
        self._rules = model._token_rules() if self.is_steered or model._gives_logits else None
        self._matcher = Matcher(model.tokenizer, grammar, prompt.begun) if grammar else None
        self._text = SettledText(
            model.tokenizer, prompt.decode, stops, calling.start_of_call if calling else None
        )
        self._written, self._content_sent = "", 0
        self._logprobs: list[TokenLogprob] = []

    @property
    def ids(self) -> list[int]:
        """The prompt and the new tokens. No network reads the padding id."""
        pad_id = self.model.tokenizer.pad_id
        ids = self.prompt.ids + self.new
        return [token for token in ids if token != pad_id] if pad_id in ids else ids

    @property
    def window(self) -> list[int]:
        """The tokens from which the next is chosen, as in the model's own search."""
        ids, context = self.ids, self.model.max_length
        hop = window_hop(context)
        return ids[max(len(ids) - 1 - context + hop, 0) // hop * hop :]

    @property
    def may_end(self) -> bool:
        """Whether it has its `min_new_tokens`."""
        return bool(len(self.new) >= self.options.min_new_tokens)

    @property
    def takes_likeliest(self) -> bool:
        """Whether its next token is simply the model's best."""
        options, rules = self.options, self._rules
        has_forced = rules is None or (rules.forced_first_id, rules.forced_last_id) != (None, None)
        changes = options.do_sample, options.no_repeat_ngram_size, options.repetition_penalty != 1
        return not (self.is_steered or has_forced or any(changes))

    def add_from(self, logits: Floats) -> Reply:
        """Choose the next token, and `add` it."""
        rules, end_ids = self._rules, list(self.model.tokenizer.end_ids)
        assert rules is not None
        allowed = self._matcher.allowed() if self._matcher else np.ones(len(logits), bool)
        allowed[[*rules.banned_ids, *([] if self.may_end else end_ids)]] = False
        token = None if self.new else rules.forced_first_id
        if rules.forced_last_id is not None and len(self.new) + 1 == self.options.max_new_tokens:
            token = rules.forced_last_id
        if token is None or self._matcher:
            token = choose(biased(logits, self.new, self._biases), self.ids, allowed, self.options)
        if token not in end_ids:
            if self._matcher:
                self._matcher.add(token)
            if self._top_logprobs is not None:
                self._logprobs.append(self._logprob(token, logits, self._top_logprobs))
        return self.add(token)

    def add(self, token: int) -> Reply:
        """Returns the piece of the reply that this token settles, which may be empty."""
        self.new.append(token)
        has_ended = token in self.model.tokenizer.end_ids
        is_full = len(self.new) >= self.options.max_new_tokens
        text = self._text.more(self.model._content(self.new), has_ended or is_full)
        if has_ended or self._text.has_stopped:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"
        content, calls = self._apart_from_call(text)
        if calls and has_ended:
            self.finish_reason = "tool_calls"
        logprobs, self._logprobs = self._logprobs, []
        return Reply(text, content, calls, logprobs, self.finish_reason)

    def _apart_from_call(self, text: str) -> tuple[str, list[ToolCall]]:
        """What is now certain to be content and, in the end, the call."""
        if not self._calling:
            return text, []
        self._written += text
        is_whole, sent = self.finish_reason is not None, self._content_sent
        self._content_sent = max(self._calling.end_of_content(self._written, is_whole), sent)
        content, start = (
            self._written[sent : self._content_sent],
            self._calling.start_of_call(self._written),
        )
        if start is None or not is_whole:
            return content, []
        call = self._calling.syntax.read(self._written[start:], f"call_{secrets.token_hex(12)}")
        return content, [call] if call else []

    def _logprob(self, token: int, logits: Floats, count: int) -> TokenLogprob:
        scores, spellings = log_softmax(logits), token_bytes(self.model.tokenizer)

        def entry(index: int) -> TokenLogprob:
            text = spellings[index].decode(errors="backslashreplace") or self.model.tokenizer.piece(
                index
            )
            return TokenLogprob(text, float(scores[index]), spellings[index])

        best = np.argpartition(-scores, min(count, len(scores) - 1))[:count]
        return entry(token)._replace(top_logprobs=[*map(entry, best[np.argsort(-scores[best])])])


def _checked_top_logprobs(steering: Mapping[str, Any]) -> int | None:
    """How many of the likeliest tokens are listed, or None for no log-probabilities at all."""
    wanted, count = steering.get("logprobs"), steering.get("top_logprobs")
    if wanted is None or wanted is False:
        if count:
            raise ValueError("`top_logprobs` needs `logprobs` to be true.")
        return None
    if count is None:
        count = 0 if wanted is True else wanted
    if not (isinstance(count, int) and 0 <= count <= MAX_TOP_LOGPROBS):
        raise ValueError(f"`logprobs` can list 0 to {MAX_TOP_LOGPROBS} tokens, not {count!r:.20}.")
    return count


def advance(drafts: Sequence[Draft], cache: Any) -> list[Reply | ValueError]:
    """Give each of a model's drafts its next token. Returns each one's piece, or why it failed.

    `cache` comes from the model's `new_cache`, and has a row for each.
    """
    model, tokens = drafts[0].model, None
    rows = [[*draft.window, *model.tokenizer.frame.closing] for draft in drafts]
    if all(x.takes_likeliest and x.may_end == drafts[0].may_end for x in drafts):
        tokens = model._likeliest(rows, cache, drafts[0].may_end)
    if tokens is not None:
        return [draft.add(token) for draft, token in zip(drafts, tokens, strict=True)]
    results: list[Reply | ValueError] = []
    for draft, logits in zip(drafts, model._next_logits(rows, cache), strict=True):
        try:
            results.append(draft.add_from(logits))
        except ValueError as error:
            results.append(error)
    return results


def pieces_alone(draft: Draft) -> Iterator[Reply]:
    """Write a draft to its end. The model's own search does, if it gives no logits."""
    model = draft.model
    if draft.finish_reason:
        yield Reply(finish_reason=draft.finish_reason)
        return
    if not model._gives_logits:
        for ids, is_last in model._token_runs(draft.prompt.ids, draft.options):
            is_full = len(ids) >= draft.options.max_new_tokens
            end = model.tokenizer.end_ids[:1] if is_last and not is_full else ()
            for token in [*ids[len(draft.new) :], *end]:
                yield draft.add(token)
                if draft.finish_reason:
                    return
        return
    cache = model._take_cache() or model.new_cache()
    try:
        while not draft.finish_reason:
            (piece,) = advance([draft], cache)
            if isinstance(piece, ValueError):
                raise piece
            yield piece
    finally:
        model._keep_cache(cache)
