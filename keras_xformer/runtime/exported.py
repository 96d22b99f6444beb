"""What `load` returns for an ONNX file or a SavedModel."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Unpack

import numpy as np

from keras_xformer.data.batching import PADDING, is_token, pad
from keras_xformer.lazy_numpy import Ids
from keras_xformer.runtime.engines import Engine, OnnxEngine, SavedModelEngine
from keras_xformer.runtime.manifest import MANIFEST, TOKENIZER, read_manifest
from keras_xformer.runtime.stepping import ALLOWED, KeyValueCache
from keras_xformer.tasks import TASKS
from keras_xformer.tasks.methods import Arrays, TextMethods
from keras_xformer.tasks.search_options import SearchArguments, SearchOptions
from keras_xformer.tasks.searching import SearchMethods
from keras_xformer.tasks.spec import TaskSpec
from keras_xformer.text.keras_forms import inspected, text_data
from keras_xformer.text.tokenizer import restore

_TEXTS_AT_ONCE = 64
_TOKENS_READ_AT_ONCE = 2048


class Exported:
    """An opened export and its manifest."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        self.engine = engine
        self.manifest = manifest

    def _feed(self, feeds: Mapping[str, Any]) -> Arrays:
        arrays = {}
        for name, value in feeds.items():
            array, dtype = np.asarray(value), self.engine.dtypes[name]
            arrays[name] = array.astype(dtype, copy=False)
            if (
                dtype.kind in "iu"
                and array.dtype != dtype
                and not np.array_equal(arrays[name], array)
            ):
                raise ValueError(f"`{name}` must hold integers that fit {dtype}.")
        return self.engine.run(arrays)


class ExportedModel(Exported):
    """Any Keras model, exported."""

    def predict(self, inputs: Any) -> Any:
        """Run one batch. Lists and arrays of any numeric type are accepted.

        Several inputs come as a list or a dictionary, and several outputs return as a dictionary.
        """
        names = self.manifest["inputs"]
        if not isinstance(inputs, Mapping):
            values = [inputs] if len(names) == 1 else list(inputs)
            inputs = dict(zip(names, values, strict=True)) if len(values) == len(names) else {}
        if set(inputs) != set(names):
            raise ValueError(f"The model takes these inputs: {', '.join(names)}.")
        outputs = self._feed(inputs)
        ordered = {name: outputs[name] for name in self.manifest["outputs"]}
        return ordered if len(ordered) > 1 else next(iter(ordered.values()))

    __call__ = predict


class ExportedTask(Exported, TextMethods):
    """A task, exported. Each subclass has the text methods of its Keras model."""

    def __init__(self, engine: Engine, manifest: dict[str, Any]) -> None:
        super().__init__(engine, manifest)
        self.tokenizer = restore(engine.metadata[TOKENIZER], manifest.get("tokenizer_settings"))
        for name in manifest.keys() & self.settings:  # An older file lacks the later ones.
            setattr(self, name, manifest[name])

    def predict(self, input_ids: Any) -> Any:
        """Run one batch of ids, given as lists or as an array. Several outputs are a dictionary.

        Like the Keras model's `predict`, it also takes texts if it gives one array for each.
        """
        input_ids, is_text = inspected(input_ids)
        if is_text:
            self._check_predicts_texts()
            rows = self._encode_texts(text_data(input_ids).texts)
            return np.stack(self._forward(rows, _TEXTS_AT_ONCE, None))
        options = self.default_options() if isinstance(self, SearchMethods) else None
        outputs = self._run(self._checked_ids(input_ids), options)
        return outputs if len(outputs) > 1 else next(iter(outputs.values()))

    __call__ = predict

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        feeds = self._feeds(ids, options)
        if "cache" in self.engine.dtypes:
            empty = np.zeros(self.manifest["empty_cache"], np.float32)
            feeds["cache"] = empty if cache is None else cache
        return self._feed(feeds)

    def _feeds(self, ids: Ids, options: SearchOptions | None) -> dict[str, Any]:
        feeds = {"input_ids": np.maximum(ids, 0), "attention_mask": is_token(ids)}
        for name, value in options._asdict().items() if options else ():
            if name in self.engine.dtypes:
                feeds[name] = value
            elif name != "shortlist" and value != SearchOptions._field_defaults[name]:
                raise ValueError(f"This export has no `{name}` option. Export the model again.")
        return feeds


class HostCacheMethods(ExportedTask, SearchMethods):
    """For the export of a decoder. An ONNX file of stock layers lets its caller keep the cache."""

    def new_cache(self, rows: int = 1) -> KeyValueCache:
        """An empty cache for `step`."""
        if "host_cache" not in self.manifest:
            raise ValueError(
                "This export keeps no cache between calls. That needs an ONNX file of format 3 or "
                "later, from a network of the stock layers."
            )
        return KeyValueCache(self.manifest["host_cache"], rows)

    def step(
        self,
        input_ids: Sequence[Sequence[int]],
        cache: KeyValueCache,
        *,
        allowed: Any = None,
        **options: Unpack[SearchArguments],
    ) -> list[list[int]]:
        """Each text's next token, or its next `max_new_tokens`, with the end token if it comes.

        Args:
            input_ids: The whole texts so far, one for each row of the cache, of any lengths.
            cache: From `new_cache`. It is brought up to date, and what it holds is not read again.
            allowed: Booleans, `(rows, vocabulary)`, true for the tokens that may be chosen.
            **options: As for `generate`, with one beam and one sequence.
        """
        chosen = self._options({"max_new_tokens": 1, "num_beams": 1, **options})
        ids = self._checked_ids(input_ids)
        if chosen.num_beams > 1 or chosen.num_return_sequences > 1 or len(ids) != len(cache):
            raise ValueError(
                "A step takes one text for each row of its cache, with one beam and one sequence."
            )
        if allowed is not None:
            allowed, shape = np.asarray(allowed), (len(ids), len(self.tokenizer))
            if allowed.dtype != bool or allowed.shape != shape or not allowed.any(axis=1).all():
                raise ValueError(
                    f"`allowed` must be booleans of shape {shape}, with a true one in each row."
                )
        outputs = self._run_with(cache, ids, chosen, allowed)
        self._check_found(outputs, chosen)
        return self._written(ids, outputs["sequences"])

    def _run(self, ids: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        if not (options and isinstance(cache, KeyValueCache)):
            return super()._run(ids, options, cache)
        return self._run_with(cache, ids, options, None) | {"next_cache": cache}  # type: ignore[dict-item]

    def _run_with(
        self, cache: KeyValueCache, ids: Ids, options: SearchOptions, allowed: Any
    ) -> Arrays:
        prompts, more = self._prompts(ids), {} if allowed is None else {ALLOWED: allowed}
        longest = max(map(len, prompts))
        if longest + (options.max_new_tokens or self.max_length) > self.max_length + 1:
            return self._feed(self._feeds(ids, options) | more)  # A window that moves is read anew.
        known, size = cache.count_known(prompts), _TOKENS_READ_AT_ONCE
        unread = max(len(row) - count for row, count in zip(prompts, known, strict=True))
        for _ in range(unread // (size + 2)):  # Each call's new keys and values are copied.
            rows = [row[: count + size + 1] for row, count in zip(prompts, known, strict=True)]
            piece = pad(rows, value=PADDING)
            known = cache.count_known(self._prompts(piece))
            self._advance(cache, piece, known, SearchOptions(max_new_tokens=1), {})
            known = cache.count_known(prompts)
        return self._advance(cache, ids, known, options, more)

    def _advance(
        self, cache: KeyValueCache, ids: Ids, known: list[int], options: SearchOptions, more: Arrays
    ) -> Arrays:
        outputs = self._feed(self._feeds(ids, options) | cache.feeds(known) | more)
        scores, new = np.split(outputs["scores"], [len(ids)])
        prompts, written = self._prompts(ids), self._written(ids, outputs["sequences"])
        texts = [prompt + tokens for prompt, tokens in zip(prompts, written, strict=True)]
        cache.store(texts, known, [*map(len, prompts)], new)
        return {"sequences": outputs["sequences"], "scores": scores.copy()}

    def _prompts(self, ids: Ids) -> list[list[int]]:
        """What the file reads of each row: no padding, no closing token, and nothing of a blank."""
        frame, rows = self.tokenizer.frame, []
        for row in ids:
            tokens = row[is_token(row) & (row != self.tokenizer.pad_id)].tolist()
            tokens = tokens[:-1] if tokens and tokens[-1] in frame.closing else tokens
            rows.append(tokens if {*tokens} - {*frame.opening, *frame.closing} else [])
        return rows

    def _written(self, ids: Ids, sequences: Any) -> list[list[int]]:
        """Each row of `sequences`, up to and with its end token."""
        ends = np.isin(sequences, self.tokenizer.end_ids)
        lengths = np.where(ends.any(axis=1), ends.argmax(axis=1) + 1, sequences.shape[1])
        rows = zip(self._prompts(ids), sequences.tolist(), lengths, strict=True)
        return [row[:length] if prompt else [] for prompt, row, length in rows]

    def _take_cache(self) -> Any:
        """The last call's, so that a chat reads only its new turn. Another thread gets a new one."""
        if "host_cache" not in self.manifest:
            return None
        return vars(self.engine).pop("last_cache", None) or self.new_cache()

    def _keep_cache(self, cache: Any) -> None:
        if isinstance(cache, KeyValueCache):
            vars(self.engine)["last_cache"] = cache

    @property
    def _reads_prompts_together(self) -> bool:
        return "host_cache" in self.manifest


def _exported_class(spec: TaskSpec) -> type[ExportedTask]:
    """Such as `ExportedTranslator`."""
    name = spec.model_class.partition(".")[2]
    members = {"__doc__": f"A `{name}`, exported.", "__module__": __name__}
    base = HostCacheMethods if spec.shape == "decoder" else ExportedTask
    return type(f"Exported{name}", (base, spec.methods), members)


_CLASSES: dict[str | None, type[Exported]] = {
    None: ExportedModel,
    **{name: _exported_class(spec) for name, spec in TASKS.items()},
}
globals().update({kind.__name__: kind for kind in _CLASSES.values()})


def open_export(
    path: Path,
    threads: int | None = None,
    providers: Sequence[Any] | None = None,
    frugal: bool = False,
) -> Exported:
    """Open a SavedModel folder or an ONNX file."""
    engine: Engine = (
        SavedModelEngine(path) if path.is_dir() else OnnxEngine(path, threads, providers, frugal)
    )
    if MANIFEST not in engine.metadata:
        raise ValueError("It was not exported by keras_xformer.")
    manifest = read_manifest(engine.metadata[MANIFEST])
    if manifest["task"] not in _CLASSES:
        raise ValueError(f"Its task, {manifest['task']!r}, is unknown. Upgrade keras_xformer.")
    return _CLASSES[manifest["task"]](engine, manifest)
