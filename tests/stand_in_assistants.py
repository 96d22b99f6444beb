"""Assistants with the real chat templates that `trl` ships, which recite a script."""

import functools
import importlib.util
from pathlib import Path

import numpy as np
import tokenizers

from keras_xformer.generation.cache import ArrayCache
from keras_xformer.generation.decoder import Decoder, TokenRules
from keras_xformer.generation.token_bytes import token_bytes
from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.tasks.generate import GenerationMethods

ENDS = ["<|im_end|>", "<|eot_id|>", "<end_of_turn>", "<\uff5cend\u2581of\u2581sentence\uff5c>"]
STARTS = ["<bos>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<start_of_turn>"]
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# How a vocabulary has the tags. "straddled" has tokens that reach across their edges.
SPELLINGS = ("added", "special", "bytes", "straddled")
_STRADDLING = ["<th", "ink>\nL", ".\n</", "think", ">\n\nB", ">\n\n{", ">\n\n<tool", "_call>\n{"]


def template(name):
    """Read without importing `trl`, which takes seconds."""
    folder = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
    return (folder / f"{name}.jinja").read_text(encoding="utf-8")


@functools.cache
def tokenizer_for(name, spelling="added"):
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = sorted(byte_level.alphabet())
    if spelling == "straddled":
        pieces += [byte_level.pre_tokenize_str(text)[0][0] for text in _STRADDLING]
    engine = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(pieces)}, []))
    engine.pre_tokenizer, engine.decoder = byte_level, tokenizers.decoders.ByteLevel()
    engine.add_special_tokens(ENDS + STARTS + (TAGS if spelling == "special" else []))
    engine.add_tokens(TAGS if spelling == "added" else [])
    return CheckpointTokenizer(
        engine.to_str(),
        size=engine.get_vocab_size(),
        pad_id=None,
        end_ids=[*map(engine.token_to_id, ENDS)],
        chat_template=template(name),
        named_tokens={"bos_token": "<bos>"},
    )


class Reciting(Decoder):
    """It likes best the longest token that goes on with the script, and then the end token."""

    least_chance = 0.6

    def __init__(self, tokenizer, context, script):
        super().__init__(tokenizer, context, TokenRules([]))
        self._script, self.prompt_length = script.encode(), None
        spellings = zip(token_bytes(tokenizer), tokenizer.pieces, strict=True)
        self._spellings = [text or piece.encode() for text, piece in spellings]

    def new_cache(self, rows=1):
        return ArrayCache(rows, 1, 1, 1)

    def forward(self, ids, cache, first_row=0, last=1, exact=True):
        logits = []
        for text, new in zip(cache.tokens[first_row:], ids, strict=False):
            text += new
            logits.append([self._logits(text[: len(text) - n]) for n in reversed(range(last))])
        return np.array(logits, "float32")

    def _logits(self, text):
        written = b"".join(self._spellings[token] for token in text[self.prompt_length :])
        rest = self._script[len(written) :] if self._script.startswith(written) else b""
        logits = [len(x) if rest.startswith(x) else 0 for x in self._spellings]
        logits[self.tokenizer.end_id] = 0.5
        return logits


class Reciter(GenerationMethods):
    """The real `chat`, over a model that writes `script` as far as it is allowed to."""

    max_length, _prefers_host = 8192, True

    def __init__(self, name, script="", spelling="added"):
        self.tokenizer, self.search_options = tokenizer_for(name, spelling), {}
        self.script = script

    def host_decoder(self):
        return Reciting(self.tokenizer, self.max_length, self.script)

    def start_replies(self, *arguments):
        completions = super().start_replies(*arguments)
        completions[0].decoder.prompt_length = len(completions[0].prompt)
        return completions

    def checked_chat(self, messages, **options):
        """The reply, once it has been seen that a stream's pieces join to the same."""
        reply = self.chat(messages, **options)
        pieces = list(self.chat(messages, stream=True, **options))
        assert "".join(pieces) == reply
        assert "".join(x.content for x in pieces) == reply.content
        assert "".join(x.reasoning_content for x in pieces) == reply.reasoning_content
        assert [token for x in pieces for token in x.logprobs] == reply.logprobs
        assert [call[1:] for x in pieces for call in x.tool_calls] == [
            call[1:] for call in reply.tool_calls
        ]
        assert pieces[-1].finish_reason == reply.finish_reason
        return reply


def their_prompt(model, messages, **options):
    """What transformers renders."""
    from checkpoints import checkpoint

    options = {"add_generation_prompt": "continue_final_message" not in options, **options}
    return checkpoint("llama")[2].apply_chat_template(
        messages,
        chat_template=model.tokenizer.chat_template,
        tokenize=False,
        bos_token="<bos>",
        **options,
    )
