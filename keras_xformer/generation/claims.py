"""What a request must show before a kept KV cache serves it.

A hit shows in `cached_tokens` and in the time to the first token. If any common beginning were a
hit, a stranger could find another's prompt by guessing one token at a time.
"""

import hashlib
import json
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from keras_xformer.generation.tools import ToolCall


class Proof(NamedTuple):
    """Of a whole transcript, with its last reply."""

    length: int
    digest: bytes


class Claim(NamedTuple):
    """One prompt's.

    It holds text and not tokens, since a reply that comes back is often tokenized otherwise than it
    was written, and without its thinking.

    Attributes:
        client: Who asks. Two clients share nothing.
        cache_key: A client's requests with the same one share any common beginning.
        transcript: All that the request says to the model.
        is_chat: Whether the transcript is made of messages.
    """

    client: Hashable = None
    cache_key: Hashable = None
    transcript: str = ""
    is_chat: bool = False

    def for_text(self, prompt: str) -> Self:
        return self._replace(transcript=f"text\0{prompt}")

    def for_chat(self, messages: Sequence[Mapping[str, Any]], settings: Mapping[str, Any]) -> Self:
        """`settings` are whatever else the template shows, such as tools."""
        parts = ["chat\0", json.dumps({k: x for k, x in settings.items() if x}, sort_keys=True)]
        for message in messages:
            content, calls = message.get("content") or "", message.get("tool_calls") or ()
            text = content if isinstance(content, str) else "".join(x["text"] for x in content)
            functions = (call.get("function", call) for call in calls)
            arguments = ((x["name"], x.get("arguments")) for x in functions)
            parts += [_heading(message["role"], message.get("name")), _body(text, arguments)]
        if messages[-1]["role"] != "assistant":  # Or else the reply goes on with that message.
            parts.append(_heading("assistant"))
        return self._replace(transcript="".join(parts), is_chat=True)

    def proof_after(self, content: str, calls: Sequence[ToolCall]) -> Proof | None:
        """What the request that follows this reply will hold. An empty reply proves nothing."""
        reply = content
        if self.is_chat:
            reply = _body(content, ((call.name, call.arguments) for call in calls))
        whole = _encoded(self.transcript + reply)
        return Proof(len(whole), hashlib.sha256(whole).digest()) if reply else None

    def among(self, proofs: Iterable[Proof]) -> set[Proof]:
        """Those that its transcript begins with."""
        whole, digest, start, held = _encoded(self.transcript), hashlib.sha256(), 0, set()
        for proof in sorted(proofs):
            digest.update(whole[start : proof.length])
            start = proof.length
            if digest.digest() == proof.digest:
                held.add(proof)
        return held


def _heading(role: str, name: str | None = None) -> str:
    """Some clients sign the replies that they send back."""
    return f"\0{role}\0{'' if role == 'assistant' else name}\0"


def _body(content: str, calls: Iterable[tuple[str, Any]]) -> str:
    """Clients trim a reply and write its arguments anew, so neither spaces nor spelling count."""
    return "".join(content.split()) + "".join(f"\0{x}\0{_canonical(own)}" for x, own in calls)


def _canonical(arguments: Any) -> str:
    try:
        value = json.loads(arguments) if isinstance(arguments, str) else arguments
        return json.dumps(value, sort_keys=True)
    except (ValueError, RecursionError):
        return json.dumps(arguments)


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
