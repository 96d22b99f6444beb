"""Running a few trials on a network, and noticing when its weights have changed."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import keras
from keras import ops

from keras_xformer.backend import NAME, Tensor
from keras_xformer.backend.inference import free_spec
from keras_xformer.backend.jax_gpu import compiler_options


def fingerprint(network: keras.Layer) -> bytes:
    """The size of each weight. It takes one pass over them, on their own device."""
    values = [weight.value for weight in network.weights]
    return ops.convert_to_numpy(_sizes()(values)).tobytes() if values else b""


@functools.cache
def _sizes() -> Any:
    if NAME == "tensorflow":
        import tensorflow as tf

        return lambda values: tf.stack([tf.nn.l2_loss(tf.cast(x, "float32")) for x in values])
    if NAME == "jax":
        import jax

        return jax.jit(lambda values: ops.stack([(x.astype("float32") ** 2).sum() for x in values]))
    import torch

    return lambda values: torch.stack([x.detach().float().norm() for x in values])


def for_trials(network: keras.Layer, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which reads the network's weights, in the form that suits a few calls on arrays.

    That is eager, except on JAX, which would compile each operator apart.
    """

    def run(*arguments: Any) -> Any:
        return function(*keras.tree.map_structure(ops.convert_to_tensor, arguments))

    if NAME == "jax":
        import jax

        @functools.partial(jax.jit, compiler_options=compiler_options())
        def stateless(weights: list[Tensor], *arguments: Any) -> Any:
            with keras.StatelessScope(list(zip(network.weights, weights, strict=True))):
                return run(*arguments)

        return lambda *arguments: stateless([x.value for x in network.weights], *arguments)
    if NAME == "torch":
        import torch

        run = torch.no_grad()(run)
    return run


@contextlib.contextmanager
def in_full_precision() -> Iterator[None]:
    """For results that others are compared with: a GPU may multiply float32 with fewer bits."""
    if NAME == "jax":
        import jax

        scope = jax.default_matmul_precision("highest")
    elif NAME == "torch":
        import torch

        scope = torch.no_grad()  # It multiplies with all bits unless it is told otherwise.
    else:
        import tensorflow as tf

        scope = tf.device("/CPU:0")
    with scope:
        yield


def trace(function: Callable[[], Any]) -> None:
    """Run the Python of `function`. On JAX, nothing is computed or compiled."""
    if NAME == "jax":
        import jax

        with keras.StatelessScope():
            jax.eval_shape(function)
    else:
        function()


def runs_as_graph(network: keras.Layer, sources: Any, targets: Any, free_axes: int) -> bool:
    """Whether it runs in a graph that knows neither the targets' shape nor the sources' first axes.

    Only TensorFlow makes such graphs. There, `x.shape[1]` is None.
    """
    if NAME != "tensorflow":
        return True
    import tensorflow as tf

    specs = [free_spec(sources, free_axes), free_spec(targets, 2)]
    with contextlib.suppress(Exception):  # A caller's `call` may raise any type.
        outputs = tf.function(lambda inputs: network(inputs), [specs], autograph=False)(
            [sources, targets]
        )
        return bool(outputs.shape[:2] == targets.shape)
    return False
