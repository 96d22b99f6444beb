"""Running many rows through a network a few at a time, so that its memory stays bounded."""

from collections.abc import Callable
from typing import Any

from keras import ops

from keras_xformer.backend import FIXED_SHAPES, Tensor, larger, while_loop

TOKENS_AT_ONCE = 8192


def in_pieces(compute: Callable[[Tensor], Tensor], ids: Tensor, width: int) -> Tensor:
    """`compute(ids)`, which gives float32 vectors of this width, equally many for each row."""
    count, length = ops.shape(ids)
    rows = larger(TOKENS_AT_ONCE // larger(length, 1), 1)
    if isinstance(count, int) and isinstance(rows, int) and count <= rows:
        return compute(ids)
    if FIXED_SHAPES:
        pieces = -(-count // rows)
        filled = ops.take(ids, ops.minimum(ops.arange(pieces * rows), count - 1), axis=0)
        outputs = ops.map(compute, ops.reshape(filled, (pieces, rows, length)))
        return ops.reshape(ops.reshape(outputs, (pieces * rows, -1, width))[:count], (-1, width))

    def add_piece(state: Any) -> Any:
        done, outputs = state
        return done + rows, ops.concatenate([outputs, compute(ids[done : done + rows])])

    # It starts from a spare vector, because OpenVINO cannot load a loop that starts from none.
    start = (ops.convert_to_tensor(0, "int32"), ops.zeros((1, width), "float32"))
    return while_loop(lambda state: state[0] < count, add_piece, start)[1][1:]
