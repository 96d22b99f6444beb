"""How a task trains: Keras's `fit`, `evaluate` and `predict`, on text too."""

import contextlib
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar

import keras
import numpy as np

from keras_xformer._progress import without_bar
from keras_xformer.backend import devices, train_step
from keras_xformer.backend.private import with_free_lengths
from keras_xformer.data.batching import BatchSize
from keras_xformer.decoding.probing import Probe
from keras_xformer.lazy_numpy import Floats
from keras_xformer.models.compiling import CompilingMethods
from keras_xformer.networks.shapes import Network
from keras_xformer.tasks.methods import TaskMethods, check_finite
from keras_xformer.training import feeding
from keras_xformer.training.datasets import Batches, TaskDataset
from keras_xformer.training.fit_call import FitArguments, own_callbacks
from keras_xformer.training.pipelines import Reread
from keras_xformer.training.recipe import compiled_plan


class FittingMethods(CompilingMethods, TaskMethods):
    """The part of `Task` that trains and evaluates it."""

    _batch_sizes: ClassVar[tuple[int, int]] = (64, 32)  # From scratch, and from a checkpoint.
    _needs_labels: ClassVar[bool] = True  # Whether `fit` must have a `y` beside its texts.

    dataset: Callable[..., TaskDataset]
    _probed: Callable[[], Probe]

    _ids_are_checked = False  # If so, a training step need not stop the device to check them.
    _step_skips_check = False  # Whether the compiled step was made then.
    _step_plan: Any = None  # The learning rates and trained weights that are compiled into it.
    train_function: Any

    # What a task supplies or changes.

    def _dataset_of(self, texts: Iterable[Any], labels: Any, **options: Any) -> TaskDataset:
        """`dataset`, from the `x` and `y` of `fit` or `evaluate`."""
        if labels is None:
            names = list(inspect.signature(self.dataset).parameters)[:2]
            noun = self.processor.noun
            raise ValueError(f"The {noun}s came alone. Give two columns: `({', '.join(names)})`.")
        return self.dataset(texts, labels, **options)

    def _labels_in_order(self, y: Any, from_text: bool) -> Any:
        """The `y` of `fit` or `evaluate`, with any named columns matched with the model's own."""
        return y

    def _class_weights(self, class_weight: Any, from_text: bool) -> Floats:
        """`class_weight`, as an array with a place for each of the last axis of `call`."""
        raise ValueError(
            "`class_weight` needs a task in which a text or a word has one class. Use "
            "`sample_weight`."
        )

    def _learn_from(self, x: Any, y: Any) -> None:
        """Take from the data of `fit` what is not learned by gradients."""

    # Training.

    def _batch_size(self, rows: int | None, tokens: int | None) -> BatchSize:
        from_scratch, from_checkpoint = self._batch_sizes
        usual = from_scratch if self.fine_tuning_rate is None else from_checkpoint
        return BatchSize.checked(rows, tokens, usual)

    def _check_arrays(self, x: Any, y: Any = None) -> None:
        """Check ids before they reach a compiled step, which may be unable to raise an error."""
        for ids in keras.tree.flatten(x) if self.processor.takes_ids else ():
            if isinstance(ids, np.ndarray):
                self._check_vocabulary(ids)
            elif isinstance(ids, TaskDataset):
                self._check_vocabulary(np.array(ids.highest))

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float = 0.0,
        validation_data: Any = None,
        shuffle: bool = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        """Keras's `fit`, on text, on a `dataset` or on ids.

        It also plans the default schedule, and resumes a `TrainingRun`. The arguments that are not
        listed are Keras's own.

        Args:
            x: Strings or pairs of them: a list, an array, a data frame's column, or a
                `tf.data.Dataset` that also holds the labels.
            y: Their labels, as the task's `dataset` takes them.
            batch_size: For text, that of `dataset`.
            validation_split: The share of the examples to hold out, drawn from all over them.
            validation_data: `(x, y)` or `(x, y, sample_weight)`, in any of these forms.
            class_weight: A weight for each label, by its name or as `y` gives it.
            sample_weight: A weight for each text.
        """
        self._check_process()
        arguments = FitArguments(
            x,
            y,
            batch_size,
            epochs,
            verbose,
            callbacks,
            validation_split,
            validation_data,
            shuffle,
            class_weight,
            sample_weight,
            initial_epoch,
            steps_per_epoch,
            validation_steps,
            validation_batch_size,
            validation_freq,
        )
        self._probed().refuse_faults()
        feeding.prepare_data(self, arguments)
        self._check_arrays(arguments.x, arguments.y)
        is_reread = isinstance(arguments.x, Reread)
        self._learn_from(arguments.x.first if is_reread else arguments.x, arguments.y)
        for dataset in (arguments.x, arguments.validation_data):
            self._share(dataset)
        is_ours = isinstance(arguments.x, TaskDataset)
        with self._skipping_id_check(is_ours), own_callbacks(self, arguments):
            if is_reread:
                arguments.x = with_free_lengths(arguments.x)
            with without_bar() if verbose else contextlib.nullcontext():
                return super().fit(**vars(arguments))

    @contextlib.contextmanager
    def _skipping_id_check(self, checked: bool) -> Iterator[None]:
        if checked != self._step_skips_check:
            self._step_skips_check, self.train_function = checked, None
        self._ids_are_checked = checked
        try:
            yield
        finally:
            self._ids_are_checked = False

    def make_train_function(self, force: bool = False) -> None:
        before: Any = self.train_function
        plan = compiled_plan(self), [*map(id, self.trainable_variables)]
        super().make_train_function(force or plan != self._step_plan)
        if self.train_function is not before:
            usual = self.train_function
            self.train_function = train_step.train_function(self, usual, self._free_axes())
            self._step_plan = plan

    def _free_axes(self) -> tuple[int, int]:
        """A built-in network takes a task's batches at any size, so one trace serves all data."""
        if not (self._step_skips_check and isinstance(self.network, Network)):
            return 0, 0
        return self.processor.free_axes, 2 if self.has_token_outputs else 1

    def _share(self, dataset: Any) -> None:
        if isinstance(dataset, TaskDataset):
            dataset.spread = devices.spread_of(self)
            dataset.seek(dataset.order)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        """Keras's `evaluate`, on what `fit` takes. `score` gives the task's own metrics."""
        self._check_process()
        if not kwargs:  # Keras's `fit` adds an argument, and is already reading its data.
            feed = feeding.Feed(x, y, sample_weight)
            x, y, sample_weight = feeding.as_feed(self, feed, batch_size, steps, seed=0)
        self._check_arrays(x, y)
        self._share(x)
        if isinstance(x, TaskDataset):
            x.seek(0)  # A mean over batches depends a little on how they are mixed.
        return super().evaluate(
            x, y, batch_size, verbose, sample_weight, steps, callbacks, return_dict, **kwargs
        )

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        """Keras's `predict`: the outputs of `call`, for ids, a `dataset` or texts, in their order.

        A task whose outputs are for tokens takes no texts here. Use its text method.
        """
        self._check_process()
        x, is_inputs = self.processor.inspected(x)
        if not is_inputs:
            return self._predict_ids(x, batch_size, verbose, steps, callbacks)
        self._check_predicts(x)
        return self._predict_in_batches(x, batch_size, verbose, steps, callbacks)

    def _predict_in_batches(
        self, inputs: Any, batch_size: int | None, verbose: Any, steps: int | None, callbacks: Any
    ) -> Any:
        size = self._batch_size(batch_size, None).rows
        return self._predict_inputs(inputs, size)[: steps and steps * size]

    def _predict_ids(
        self, x: Any, batch_size: int | None, verbose: Any, steps: int | None, callbacks: Any
    ) -> Any:
        self._check_arrays(x)
        if not isinstance(x, Batches):
            return super().predict(x, batch_size, verbose, steps, callbacks)
        batches = x.with_same_lengths() if self.has_token_outputs else x
        self._share(batches)
        if steps is not None and steps < len(batches):
            raise ValueError(
                "A `dataset` is shuffled, so its first `steps` are not its first texts. Leave out "
                "`steps`, or give fewer texts."
            )
        numbers = batches.example_numbers()
        outputs = super().predict(batches, None, verbose, steps, callbacks)
        return feeding.in_given_order(check_finite(outputs), batches, numbers, self.blank_output)

    def train_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        feeding.refuse_text(x, "fit")
        if self.train_function is None:
            self._probed().refuse_faults()
        return super().train_on_batch(x, *args, **kwargs)

    def test_on_batch(self, x: Any, *args: Any, **kwargs: Any) -> Any:
        feeding.refuse_text(x, "evaluate")
        return super().test_on_batch(x, *args, **kwargs)

    def predict_on_batch(self, x: Any) -> Any:
        feeding.refuse_text(x, "predict")
        return super().predict_on_batch(x)
