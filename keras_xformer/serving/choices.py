"""Replies and their pieces, as the `choices` of OpenAI's two formats."""

from typing import Any, Protocol

from keras_xformer.generation.replies import Reply, TokenLogprob

Choice = dict[str, Any]


class Choices(Protocol):
    """The format of one request's choices."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def whole(self, index: int, reply: Reply) -> Choice:
        """Of a reply that is not streamed."""

    def chunks(self, index: int, piece: Reply) -> list[Choice]:
        """One for each chunk that a stream sends for this piece."""


class ChatChoices:
    """Those of `/v1/chat/completions`."""

    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, with_logprobs: bool) -> None:
        self._with_logprobs = with_logprobs
        self._begun: set[int] = set()

    def whole(self, index: int, reply: Reply) -> Choice:
        return self._choice(index, reply, reply.finish_reason, message=reply.message)

    def chunks(self, index: int, piece: Reply) -> list[Choice]:
        chunks = []
        if index not in self._begun:
            self._begun.add(index)
            chunks.append(self._choice(index, None, delta={"role": "assistant", "content": ""}))
        texts = {"reasoning_content": piece.reasoning_content, "content": piece.content}
        delta: dict[str, Any] = {name: text for name, text in texts.items() if text}
        if delta or piece.logprobs:
            chunks.append(self._choice(index, piece, delta=delta or {"content": ""}))
        for place, call in enumerate(piece.message.get("tool_calls", ())):
            delta = {"tool_calls": [{"index": place, **call}]}
            chunks.append(self._choice(index, None, delta=delta))
        if piece.finish_reason:
            chunks.append(self._choice(index, None, piece.finish_reason, delta={}))
        return chunks

    def _choice(
        self, index: int, scored: Reply | None, finish_reason: str | None = None, **text: Any
    ) -> Choice:
        logprobs = None
        if self._with_logprobs and scored is not None:
            logprobs = {"content": listed_logprobs(scored.logprobs), "refusal": None}
        return {"index": index, **text, "logprobs": logprobs, "finish_reason": finish_reason}


def listed_logprobs(tokens: list[TokenLogprob]) -> list[dict[str, Any]]:
    """As chats and responses have them."""
    return [_token(x) | {"top_logprobs": [*map(_token, x.top_logprobs)]} for x in tokens]


def _token(token: TokenLogprob) -> dict[str, Any]:
    return {"token": token.token, "logprob": token.logprob, "bytes": list(token.bytes)}


class TextChoices:
    """Those of `/v1/completions`. `prompts` holds each choice's."""

    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, prompts: list[str], echo: bool, with_logprobs: bool) -> None:
        self._with_logprobs = with_logprobs
        self._unsent = [prompt if echo else "" for prompt in prompts]
        self._offsets = [*map(len, prompts)]  # Of each next token, in the prompt and its reply.

    def whole(self, index: int, reply: Reply) -> Choice:
        text, self._unsent[index] = self._unsent[index] + reply, ""
        logprobs = self._logprobs(index, reply.logprobs) if self._with_logprobs else None
        return {
            "index": index,
            "text": text,
            "logprobs": logprobs,
            "finish_reason": reply.finish_reason,
        }

    def chunks(self, index: int, piece: Reply) -> list[Choice]:
        return [self.whole(index, piece)] if piece or piece.logprobs or piece.finish_reason else []

    def _logprobs(self, index: int, tokens: list[TokenLogprob]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token.bytes)  # Characters.
        return {
            "tokens": [token.token for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": [
                {other.token: other.logprob for other in (*token.top_logprobs, token)}
                for token in tokens
            ],
            "text_offset": offsets,
        }
