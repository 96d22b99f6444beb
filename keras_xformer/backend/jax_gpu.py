"""JAX on a GPU, where compiling can take longer than the steps do."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from keras_xformer.backend import NAME, Tensor, devices
from keras_xformer.backend.private import layers_of

Function = Callable[..., Any]

_BATCHES_SEARCHED = 256  # For their shapes. A rarer shape is compiled when it comes.
_MOST_COMPILERS = 8  # Each takes about two cores, and memory.
_TRITON_MATMULS = "xla_gpu_enable_triton_gemm"


def is_in_use() -> bool:
    """Whether JAX computes on a single GPU."""
    return NAME == "jax" and keras.distribution.distribution() is None and bool(devices.gpus())


def compiler_options() -> dict[str, bool]:
    """For `jax.jit`: on a GPU, leave matmuls to cuBLAS, unless the user's `XLA_FLAGS` decide.

    XLA would compile and time many Triton kernels for each matmul. That about doubles the work of
    compiling, and the program is no quicker.
    """
    if not devices.gpus() or _TRITON_MATMULS in os.environ.get("XLA_FLAGS", ""):
        return {}
    return {_TRITON_MATMULS: False} if _is_known(_TRITON_MATMULS) else {}


@functools.cache
def _is_known(option: str) -> bool:
    """XLA's options come and go. In `XLA_FLAGS`, an unknown one would end the process."""
    import jax

    try:
        jax.jit(lambda: 0).lower().compile({option: False})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def train_function(model: keras.Model, usual: Function) -> Function:
    """Keras's `usual` one, as a `Step` if it can be one."""
    return Step(usual, lambda: _logits_in_bfloat16(model)) if _is_one_program(model) else usual


def test_function(model: keras.Model, usual: Function) -> Function:
    """Likewise."""
    return Step(usual) if not isinstance(usual, Step) and _is_one_program(model) else usual


def _is_one_program(model: keras.Model) -> bool:
    is_compiled = model.jit_compile and not (model.run_eagerly or keras.config.is_nnx_enabled())
    return bool(is_compiled and model.steps_per_execution == 1 and is_in_use())


class Step:
    """Runs one batch, as Keras's `usual` function does, but is compiled with `compiler_options`.

    Args:
        usual: Takes the state and an iterator over batches.
        scope: Makes the context in which `usual` is traced.
    """

    def __init__(self, usual: Function, scope: Callable[[], Any] = contextlib.nullcontext) -> None:
        import jax

        def step(state: Any, batch: Any) -> Any:
            with scope():
                return usual(state, iter([batch]))

        self._step = jax.jit(step, donate_argnums=0, compiler_options=compiler_options())
        self._expected: list[tuple[tuple[int, ...], ...]] = []

    def expect(self, dataset: keras.utils.PyDataset) -> None:
        """Have the next call compile for all shapes of these batches, side by side."""
        batches = (dataset[i] for i in range(min(len(dataset), _BATCHES_SEARCHED)))
        self._expected = sorted({tuple(map(np.shape, keras.tree.flatten(x))) for x in batches})

    def __call__(self, state: Any, iterator: Iterator[Any]) -> Any:
        batch = next(iterator)
        if len(self._expected) > 1:
            self._compile_expected(state, batch)
        return self._step(state, batch)

    def _compile_expected(self, state: Any, batch: Any) -> None:
        """JAX keeps the programs. One that fails here is compiled again when its batch comes."""
        import jax

        expected, self._expected = self._expected, []
        arrays, structure = jax.tree.flatten(batch)
        compilers = min(max((os.cpu_count() or 1) // 2, 1), _MOST_COMPILERS)
        with ThreadPoolExecutor(compilers) as pool:
            for shapes in expected:  # Keras's layers can be traced by only one thread at a time.
                blank = [np.zeros(n, x.dtype) for n, x in zip(shapes, arrays, strict=True)]
                like = jax.tree.unflatten(structure, jax.device_put(blank))
                pool.submit(self._step.lower(state, like).compile)


@contextlib.contextmanager
def _logits_in_bfloat16(model: keras.Model) -> Iterator[None]:
    """Under any policy, a `ReversibleEmbedding` does a model's largest matmul in float32."""
    embeddings = [
        layer
        for layer in layers_of(model)
        if isinstance(layer, keras.layers.ReversibleEmbedding)
        and (layer.compute_dtype, layer.reverse_dtype) == ("bfloat16", None)
    ]
    try:
        for layer in embeddings:
            layer.reverse_dtype = "bfloat16"
        yield
    finally:
        for layer in embeddings:
            layer.reverse_dtype = None


def are_finite(values: Sequence[Tensor]) -> bool:
    """Whether all their numbers are. Copying them to the host would take as long as many steps."""
    return bool(_finite_check()(values))


@functools.cache
def _finite_check() -> Any:
    import jax
    from jax import numpy as jnp

    return jax.jit(lambda values: jnp.array([jnp.isfinite(x).all() for x in values]).all())
