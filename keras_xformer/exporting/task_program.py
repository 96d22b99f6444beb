"""A task's export: from ids to what its `infer` returns, with any search options as inputs."""

import math
from typing import Any

import numpy as np
from keras import ops

from keras_xformer.backend import IMPOSSIBLE, Tensor
from keras_xformer.backend.pieces import in_pieces
from keras_xformer.data.batching import PADDING, pad
from keras_xformer.exporting.guards import guarded
from keras_xformer.exporting.onnx_decoder import SplicedDecoder, is_stock
from keras_xformer.exporting.program import ExportError, Input, Program, compare
from keras_xformer.exporting.saved_model import verify_text
from keras_xformer.models.task import Task
from keras_xformer.runtime.manifest import TOKENIZER
from keras_xformer.runtime.stepping import ALLOWED, WITH_CACHE, WITH_LOGITS
from keras_xformer.tasks.search_options import SearchOptions

# Text lengths and options to verify a search with. Between them they use every option.
_TRIALS = (
    ((5, 3, 1, 4), SearchOptions(max_new_tokens=4, min_new_tokens=3, no_repeat_ngram_size=2)),
    ((8, 9), SearchOptions(3, 2, 3, 0, 0.6, 5.0, repetition_penalty=1.3)),
    (
        (5,),
        SearchOptions(1, 2, 3, do_sample=1, temperature=2.0, top_k=9, top_p=0.9, min_p=0.1, seed=7),
    ),
)

_SHORTLIST_TOLERANCE = 0.05


def describe_task(
    model: Task, for_onnx: bool = False, may_shortlist: bool = True, portable: bool = False
) -> Program:
    """The program, from `input_ids` and `attention_mask`.

    A `portable` one is traced whole, and takes no cache: OpenVINO misreads an empty default.
    """
    defaults, decoder = model._export_options(), None
    empty_cache = None if portable else model._first_cache()
    if for_onnx and defaults and is_stock(model.network) and not portable:
        may_shortlist = may_shortlist and bool(defaults["shortlist"])
        decoder = SplicedDecoder(model.network, may_shortlist, model.max_length)
    if not (decoder and decoder.has_shortlist):
        defaults.pop("shortlist", None)
    if not model.has_token_outputs:
        (output,) = model.infer(ops.convert_to_tensor(_random_ids(model, (2,))), None).values()
        shape = tuple(output.shape[1:])

    def infer(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        inputs = guarded(model, inputs)
        ids = ops.cast(inputs["input_ids"], "int32")
        ids = ops.where(ops.equal(inputs["attention_mask"], 0), PADDING, ids)
        if not model.has_token_outputs:
            return _encoded(model, shape, ids)
        if not defaults:
            return model.infer(ids, None)
        chosen = {
            name: ops.cast(inputs[name], "int32" if isinstance(default, int) else "float32")
            for name, default in defaults.items()
        }
        if decoder:
            decoder.allowed = inputs.get(ALLOWED)
            if WITH_LOGITS in inputs and decoder.has_shortlist:
                chosen["shortlist"] *= ops.cast(ops.equal(inputs[WITH_LOGITS], 0), "int32")
            outputs = model.infer(ids, SearchOptions(**chosen), external=decoder)  # type: ignore[call-arg]
            if empty_cache is not None:
                outputs["next_cache"] = -inputs["cache"]  # The decoder replaces it.
        else:
            cache = [] if empty_cache is None else [inputs["cache"]]
            outputs = model.infer(ids, SearchOptions(**chosen), *cache)
        return outputs | {"sequences": ops.cast(outputs["sequences"], "int64")}

    def verify(exported: Any) -> None:
        (_verify_search if defaults else _verify_outputs)(model, exported)
        if empty_cache is not None:
            _verify_cache(exported)
        if decoder and decoder.has_host_cache:
            _verify_host_cache(model, exported)
        if defaults.get("shortlist"):
            _verify_shortlist(exported)
        if exported.manifest.get("takes_text"):
            verify_text(exported)

    inputs = [Input(name, "int64", ("batch", "length")) for name in ("input_ids", "attention_mask")]
    inputs += [
        Input(name, "int64" if isinstance(value, int) else "float32", default=value)
        for name, value in defaults.items()
    ]
    outputs: dict[str, Any] = dict(model.output_axes)
    manifest = {"task": model.task, **model.stored_settings()}
    if empty_cache is not None:
        parts, heads, _, head_dim = manifest["empty_cache"] = empty_cache.shape
        inputs.append(Input("cache", "float32", (parts, heads, "known", head_dim), default=0.0))
        outputs["next_cache"] = (parts, heads, "next_known", head_dim)
    if decoder and decoder.has_host_cache:
        inputs += decoder.host_inputs()
        if empty_cache is not None:
            inputs.append(Input(WITH_CACHE, "int64", default=1))
        manifest["host_cache"] = decoder.cache_shape()
        manifest["token_rules"] = model._token_rules()._asdict()
    if defaults and not for_onnx:
        manifest["options"] = defaults
    files = {TOKENIZER: model.tokenizer.to_json()}
    return Program(model, infer, inputs, outputs, manifest, files, verify, decoder=decoder)


def _encoded(model: Task, shape: tuple[int, ...], ids: Tensor) -> dict[str, Tensor]:
    """`infer`, a few rows at a time, for a task whose output has this shape for each text."""
    (name,) = model.output_axes
    width = math.prod(shape)
    rows = in_pieces(lambda x: ops.reshape(model.infer(x, None)[name], (-1, width)), ids, width)
    return {name: ops.reshape(rows, (-1, *shape))}


def _random_ids(model: Any, lengths: tuple[int, ...]) -> Any:
    """Texts of about these lengths, each inside the tokenizer's frame."""
    random, frame = np.random.default_rng(lengths), model.tokenizer.frame
    words = np.setdiff1d(np.arange(3, len(model.tokenizer)), [model.tokenizer.filler_id])
    room = model.max_input_length - len(frame.opening) - len(frame.closing)
    rows = [random.choice(words, min(length - 1, room)) for length in lengths]
    ids = pad([[*frame.opening, *row, *frame.closing] for row in rows], value=PADDING)
    return model._trial_ids(ids)


def _run_both(
    model: Task, exported: Any, lengths: tuple[int, ...], options: Any
) -> tuple[Any, Any]:
    """The export's outputs and the model's, which runs eagerly so as to share no trace with it."""
    ids = _random_ids(model, lengths)
    expected = model.infer(ops.convert_to_tensor(ids), options)
    return exported._run(ids, options), {k: ops.convert_to_numpy(v) for k, v in expected.items()}


def _verify_outputs(model: Task, exported: Any) -> None:
    for lengths in ((7, 2, 1), (3, 150)):
        outputs, expected = _run_both(model, exported, lengths, None)
        for name in expected:
            compare(name, outputs[name], expected[name])


def _verify_search(model: Task, exported: Any) -> None:
    diverged = 0
    for lengths, options in _TRIALS:
        outputs, expected = _run_both(model, exported, lengths, options._replace(shortlist=0))
        if not expected["scores"][0] > IMPOSSIBLE / 2:
            raise ExportError("The model's outputs are not finite. Did its training diverge?")
        pairs = zip(outputs["sequences"].tolist(), expected["sequences"].tolist(), strict=True)
        same = np.array([exported._content(a) == exported._content(b) for a, b in pairs])
        diverged += int((~same).reshape(len(lengths), -1).any(axis=1).sum())
        if diverged > 1:  # Rounding may break a tie the other way, but hardly twice.
            raise ExportError(
                f"The export disagrees with the model: it gives {outputs['sequences'].tolist()}, "
                f"not {expected['sequences'].tolist()}."
            )
        compare("scores", outputs["scores"][same], expected["scores"][same])


def _verify_cache(exported: Any) -> None:
    """A text must score the same whether or not its beginning comes from a cache."""
    ids, scoring = _random_ids(exported, (7,)), SearchOptions(max_new_tokens=1, score_input=5)
    cache = exported._run(ids[:, :3], SearchOptions(max_new_tokens=1))["next_cache"]
    with_cache, without = (exported._run(ids, scoring, x)["scores"] for x in (cache, None))
    compare("next_cache", with_cache, without)


def _verify_host_cache(model: Task, exported: Any) -> None:
    """Likewise for rows of different lengths, and a cache that a host keeps."""
    ids, cache = _random_ids(exported, (9, 6)), exported.new_cache(2)
    options = SearchOptions(max_new_tokens=1, shortlist=0)
    for end in (3, 4, None):
        with_cache = exported._run(ids[:, :end], options, cache)["scores"]
    compare("scores", with_cache, exported._run(ids, options)["scores"])
    rows = [row[: model.max_length] for row in exported._prompts(ids)]
    found = exported.next_logits(rows, cache)[1]
    expected = model.network(ops.convert_to_tensor([rows[1]], "int32"), training=False)[0, -1]
    compare("logits", found, ops.convert_to_numpy(expected))


def _verify_shortlist(exported: Any) -> None:
    """It must find the best token, and nearly the same probability for it."""
    ids = _random_ids(exported, tuple(range(2, 10)))
    short, whole = (
        exported._run(ids, SearchOptions(max_new_tokens=1, shortlist=x))["scores"] for x in (1, 0)
    )
    if not (error := np.abs(short - whole).max()) < _SHORTLIST_TOLERANCE:
        raise ExportError(
            f"With the shortlist, a log-probability is off by {error:.2g}. Turn it off, with "
            "--no-shortlist or `set_search_options(shortlist=False)`."
        )
