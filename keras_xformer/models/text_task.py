"""The base of the Keras models that read text."""

from typing import Any, ClassVar

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor
from keras_xformer.data.batching import PADDING, bucket, is_token, power_of_two
from keras_xformer.decoding.probing import SOURCE_LENGTH, Probe, padded_sources, trial_ids
from keras_xformer.generation.options import SearchOptions
from keras_xformer.layers.positional_encoding import position_limit
from keras_xformer.layers.recording import Records
from keras_xformer.lazy_numpy import Array, Ids
from keras_xformer.models.task import Task
from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.text_methods import TextMethods
from keras_xformer.training import feeding


class TextTask(Task, TextMethods):
    """A network on int32 token ids, in which `PADDING` stands for no token."""

    _probe_lengths: ClassVar[tuple[int, ...]] = (2,)  # To try each input with. They must differ.

    # What a subclass may change.

    def _padded_length(self, length: int) -> int:
        """That of the inputs of `infer`, where each shape is compiled anew."""
        return bucket(length)

    def _attention_source(self, text: str) -> tuple[list[list[int]], str]:
        """The ids of each window in which a text is read, and a note for the user, or ""."""
        return self._tokenize(self.tokenizer, [text]), ""

    def _attention_target(self, source: list[int], limit: int) -> list[int] | None:
        """What is written for them, if the network has a second input."""
        return None

    def _new_probe(self) -> Probe:
        return Probe(self.network, self._trial_sources(), self.tokenizer.filler_id)

    def _token_ids(self, inputs: Any) -> list[Tensor]:
        return list(keras.tree.flatten(inputs))

    # What all share.

    def _first_inputs(self) -> Any:
        ids = [ops.ones((1, length), "int32") for length in self._probe_lengths]
        return ids if len(ids) > 1 else ids[0]

    def _most_positions(self, records: Records) -> int | None:
        return position_limit(records, self._probe_lengths[0])

    def _batch_of(self, inputs: dict[str, Tensor]) -> Tensor:
        ids = ops.cast(inputs["input_ids"], "int32")
        return ops.where(ops.equal(inputs["attention_mask"], 0), PADDING, ids)

    def _in_few_shapes(self, batch: Ids) -> Ids:
        rows, length = batch.shape
        extra_rows = power_of_two(rows) - rows
        extra_length = min(self._padded_length(length), self.max_input_length) - length
        return np.pad(batch, ((0, extra_rows), (0, extra_length)), constant_values=PADDING)

    def _trial_sources(self) -> Ids:
        pad_id, length = self.tokenizer.filler_id, min(SOURCE_LENGTH, self.max_length)
        return padded_sources(trial_ids(len(self.tokenizer), [pad_id], 3, length), pad_id)

    def _run(self, batch: Ids, options: SearchOptions | None = None, cache: Any = None) -> Arrays:
        if self._probed().sees_padding:
            return self._run_each(batch, options)
        return self._run_together(batch, options, cache)

    def _run_each(self, ids: Ids, options: SearchOptions | None) -> Arrays:
        """One text at a time and with no padding, for a network that padding disturbs."""
        filler, found = self.tokenizer.filler_id, []
        for row in ids:
            length = np.flatnonzero(is_token(row) & (row != filler)).max(initial=0) + 1
            found.append(self._compiled(self.infer)(row[None, :length], options))
            if options and options.do_sample:
                options = options._replace(first_row=options.first_row + 1)
        return {
            name: _joined([ops.convert_to_numpy(x[name]) for x in found], filler)
            for name in self.output_axes
        }

    def _predict_in_batches(
        self, inputs: Any, batch_size: int | None, verbose: Any, steps: int | None, callbacks: Any
    ) -> Any:
        if self._probed().sees_padding:
            return self._predict_inputs(inputs, 1)
        batches, set_aside = feeding.batches_to_predict(self, inputs, batch_size, steps)
        outputs = self._predict_ids(batches, None, verbose, None, callbacks)
        if set_aside:
            outputs = outputs.astype(np.float32)
            found = self._forward([*set_aside.values()], batches.size.rows, None)
            outputs[[*set_aside]] = np.reshape(found, (len(found), -1))
        return outputs


def _joined(batches: list[Array], filler_id: int) -> Array:
    """As one batch, in which shorter rows of ids are filled up with this id, and others with 0."""
    shape = np.max([x.shape for x in batches], axis=0)
    filler = filler_id if batches[0].dtype.kind == "i" else 0
    return np.concatenate(
        [np.pad(x, [(0, n) for n in shape - x.shape], constant_values=filler) for x in batches]
    )
