"""Compiling a model's `infer` for the backend."""

import contextlib
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from keras_xformer._turns import is_taking_turns, stoppable
from keras_xformer.backend import NAME, Bounded, Tensor
from keras_xformer.backend.jax_gpu import compiler_options
from keras_xformer.backend.kernels import never_converted, never_exported
from keras_xformer.data.batching import power_of_two
from keras_xformer.runtime.interrupting import cancellable
from keras_xformer.runtime.memory import reuse_freed_memory

_LEAST_NEW_TOKENS = 8  # That a loop of fixed shapes has room for.
_MANY_TOKENS = 256  # From here on, page faults slow a call down.


def _free_options(options: Any) -> tuple[dict[str, Any], Any]:
    """The options that one XLA program takes as inputs, and those that it is compiled for."""
    names = "seed first_row score_input temperature length_penalty length_penalty_offset".split()
    bounds = {}
    if limit := options.max_new_tokens:
        names += ["max_new_tokens", "min_new_tokens"]
        bounds["max_new_tokens"] = max(power_of_two(limit), _LEAST_NEW_TOKENS)
    free = {name: getattr(options, name) for name in names}
    return free, options._replace(**dict.fromkeys(names, 0) | bounds)


def free_spec(array: Any, free_axes: int) -> Any:
    """TensorFlow's description of arrays like this one, of any size along so many first axes."""
    import tensorflow as tf

    shape = [None if axis < free_axes else size for axis, size in enumerate(array.shape)]
    return tf.TensorSpec(shape, array.dtype)


def compile_inference(
    model: keras.Model, function: Callable[..., Any], free_axes: int
) -> Callable[..., Any]:
    """Compile `function(ids, options, *cache)`, which reads the weights of `model`.

    `options` is None or a `SearchOptions`. TensorFlow traces once for all options and all sizes
    of the first `free_axes` and of a cache's third axis. JAX compiles for each shape and kind of
    search. PyTorch runs eagerly.
    """
    if NAME == "tensorflow":
        import tensorflow as tf

        traced = tf.function(lambda *arguments: function(*arguments), autograph=False)

        def run(ids: Any, options: Any, *cache: Any) -> Any:
            options = options and tf.nest.map_structure(tf.constant, options)
            shapes = [[None if i == 2 else n for i, n in enumerate(x.shape)] for x in cache]
            growing = [
                tf.TensorSpec(shape, x.dtype) for shape, x in zip(shapes, cache, strict=True)
            ]
            is_one_pass = options is None and not cache  # A search's matmuls have few rows.
            if is_one_pass and ids.size >= _MANY_TOKENS:
                reuse_freed_memory()
            with never_converted(), never_exported() if is_one_pass else contextlib.nullcontext():
                graph = traced.get_concrete_function(free_spec(ids, free_axes), options, *growing)
            arguments = tf.constant(ids), options, *map(tf.constant, cache)
            if not is_taking_turns():
                return graph(*arguments)
            graph, cancel = cancellable(graph)
            with stoppable(cancel):
                return graph(*arguments)

        return run

    if NAME == "jax":
        import jax

        def stateless(
            weights: list[Tensor], ids: Tensor, free: Any, options: Any, *cache: Any
        ) -> Any:
            with keras.StatelessScope(list(zip(model.weights, weights, strict=True))):
                if "max_new_tokens" in free:
                    limit = Bounded(free["max_new_tokens"], options.max_new_tokens)
                    free = free | {"max_new_tokens": limit}
                return function(ids, options and options._replace(**free), *cache)

        jitted = jax.jit(stateless, static_argnums=3, compiler_options=compiler_options())

        def run_jitted(ids: Any, options: Any, *cache: Any) -> Any:
            free, fixed = _free_options(options) if options else ({}, None)
            return jitted([weight.value for weight in model.weights], ids, free, fixed, *cache)

        return run_jitted

    import torch

    def eager(ids: Any, options: Any, *cache: Any) -> Any:
        with torch.no_grad():
            return function(ops.convert_to_tensor(ids), options, *map(ops.convert_to_tensor, cache))

    return eager
