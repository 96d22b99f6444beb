"""Between what a caller gives a task, such as texts or pictures, and what its network reads."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from keras_xformer._progress import counted
from keras_xformer._turns import take_turn
from keras_xformer.data.batching import check_batch_size
from keras_xformer.data.in_memory import is_tf_data
from keras_xformer.data.keras_forms import TextData
from keras_xformer.lazy_numpy import Array, np

Progress = Callable[[int], None] | None
Batches = Iterator[tuple[list[int], Array]]  # Each with the indices of its rows.


class TensorSpec(NamedTuple):
    """An input of an export. An axis that has a name in place of a size is dynamic."""

    name: str
    dtype: str
    shape: tuple[int | str, ...]


class Processor:
    """Turns *inputs* into *rows*, one for each, and those into *batches*, which `infer` takes.

    The defaults suit rows of one shape, whose batch is an export's only input.
    """

    noun: ClassVar[str]  # What messages call an input.
    takes_ids: ClassVar[bool] = False  # Whether a batch is token ids, filled up with `PADDING`.

    @property
    def specs(self) -> Sequence[TensorSpec]:
        """An export's inputs, apart from any search options."""
        raise NotImplementedError

    def encode(self, inputs: Iterable[Any]) -> Sequence[Any]:
        """The row of each input. One that cannot be taken raises an `InputError`."""
        raise NotImplementedError

    def checked(self, batch: Any) -> Array:
        """A caller's own batch."""
        raise NotImplementedError

    def samples(self, sizes: tuple[int, ...]) -> Array:
        """A made-up batch, with a row for each of the sizes. Rows that can vary follow them."""
        raise NotImplementedError

    def batches(self, rows: Sequence[Any], batch_size: int, progress: Progress) -> Batches:
        """Those for one pass through the network."""
        check_batch_size(batch_size)
        places = range(len(rows))
        groups = (list(places[start : start + batch_size]) for start in places[::batch_size])
        return batches_of(rows, groups, np.stack, progress)

    def feeds(self, batch: Array) -> dict[str, Array]:
        """A batch as the inputs of `specs`."""
        (spec,) = self.specs
        return {spec.name: batch}

    def inspected(self, x: Any) -> tuple[Any, bool]:
        """What to use for the `x` of `fit` or `predict`, and whether it is inputs or batches."""
        return x, not (is_tf_data(x) or hasattr(type(x), "num_batches"))

    def columns(
        self, x: Any, y: Any = None, weights: Any = None, batches: int | None = None
    ) -> TextData:
        """Keras's three arguments for data, if they are inputs. So many `batches` will be used."""
        return TextData(x, y, weights)

    @property
    def free_axes(self) -> int:
        """How many of a batch's first axes vary."""
        return sum(isinstance(size, str) for size in self.specs[0].shape)


def batches_of(
    rows: Sequence[Any],
    groups: Iterable[list[int]],
    join: Callable[[list[Any]], Array],
    progress: Progress,
) -> Batches:
    """`join` of each group's rows. The loop over them shows its progress, and takes turns."""
    for indices in counted(groups, len(rows), size=len):
        take_turn()
        yield indices, join([rows[i] for i in indices])
        if progress:
            progress(len(indices))
