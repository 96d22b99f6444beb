"""Running a network's own `call` while our layers inside it do something else, such as caching."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from keras import ops

from keras_xformer._context import set_to
from keras_xformer.backend import Tensor


class Interceptor:
    """What our layers ask as they run. This one changes nothing."""

    def call(self, layer: Any, run: Callable[[], Tensor]) -> Tensor:
        """The outputs of one of our layers, which `run` computes."""
        return run()

    def position(self) -> int | Tensor:
        """How many tokens come before those that the running layer is given."""
        return 0

    def self_attention(
        self, layer: Any, inputs: Tensor, mask: Tensor | None, bias: Tensor | None, training: Any
    ) -> Tensor:
        """The outputs of a `MultiHeadSelfAttention`."""
        return layer.run(inputs, mask, training=training, bias=bias)[0]

    def memory(
        self, layer: Any, context: Tensor, mask: Tensor | None, has_pairs: bool
    ) -> tuple[Any, Tensor | None]:
        """The keys and values that a `MultiHeadCrossAttention` attends to, and their mask.

        Rows of its inputs may share them, unless it `has_pairs`: a mask or a bias for each query.
        """
        return layer.project(context), mask

    def encode(self, encoder: Any, x: Tensor, is_real: Tensor, training: bool | None) -> Tensor:
        """The outputs of the stack in an `AssembledEncoder`."""
        return encoder(x, inputs_mask=is_real, training=training)

    def length(self, inputs: Tensor) -> int | Tensor:
        """That of the rows in which a self-attention's inputs attend to each other."""
        return ops.shape(inputs)[1]

    def split_heads(self, tokens: Tensor, batch: int | Tensor, head_dim: int) -> Tensor:
        """Projected tokens, a row for each, as `(batch, heads, length, head_dim)`."""
        # tf2onnx miscompiles this reshape if its sizes are read from the output of a `Dense`.
        shape = (batch, -1, tokens.shape[-1] // head_dim, head_dim)
        return ops.transpose(ops.reshape(tokens, shape), (0, 2, 1, 3))

    def join_heads(self, heads: Tensor, width: int) -> Tensor:
        """The other way: a row for each token that the attention was given."""
        return ops.reshape(ops.transpose(heads, (0, 2, 1, 3)), (-1, width))


_PLAIN = Interceptor()
_current: ContextVar[Interceptor] = ContextVar("interceptor", default=_PLAIN)


def interceptor() -> Interceptor:
    """The one in force in this thread."""
    return _current.get()


@contextlib.contextmanager
def intercepted_by(other: Interceptor) -> Iterator[None]:
    """Inside, our layers ask `other`."""
    with set_to(_current, other):
        yield
