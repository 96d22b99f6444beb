"""Running a sample through an ONNX file, to fit its quantisation and to measure the change."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx_ir as ir

from keras_xformer.exporting.onnx_saving import fix_names
from keras_xformer.exporting.program import sample_path
from keras_xformer.exporting.quantize.matmuls import add_probes
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import truncating
from keras_xformer.runtime.exported import open_export
from keras_xformer.runtime.step_file import STEP_FILE
from keras_xformer.tasks.sequences import SOURCES
from keras_xformer.tasks.specs.base import TaskSpec
from keras_xformer.tasks.specs.searching import GREEDY_MEAN, SearchTrial
from keras_xformer.tasks.specs.trial import judge_outputs

_CALIBRATION_SAMPLES = 16
_MAX_ROWS, _MAX_ROWS_COMPENSATING = 512, 8192  # Of each matmul's inputs.


class TaskTrial:
    """A task is tried on its own kind of inputs, such as texts."""

    def __init__(self, spec: TaskSpec, texts: Sequence[Any] | None) -> None:
        self._trial, self._texts = spec.trial, spec.trial.inputs(texts or spec.trial.built_in())
        self._whose = "of your" if texts else spec.trial.built_in_kind
        self.prefers_blocks = spec.shape == "decoder"
        # A search's loop runs once for each token, and an encoder's once for a whole text.
        self.rows_per_step = 64 if spec.shape == "encoder" else 16

    @counting_unspelled(report=False)
    @truncating()
    def calibrate(self, exported: Any, thorough: bool) -> None:
        self._trial.calibrate(
            exported, self._texts[: None if thorough else _CALIBRATION_SAMPLES], thorough
        )

    def describe_fitting(self, thorough: bool) -> str:
        if thorough or len(self._texts) <= _CALIBRATION_SAMPLES:
            return f" It was fitted on those {self._trial.noun}."
        return f" It was fitted on the first {_CALIBRATION_SAMPLES} of them."

    @counting_unspelled(report=False)
    @truncating()
    def measure(self, exported: Any) -> Any:
        answers = self._trial.results(exported, self._texts, **self._trial.repeatable_options)
        return answers, self._trial.fingerprint(exported, self._texts)

    def compare(self, exact: Any, found: Any) -> tuple[str, bool]:
        change, is_broken = self._trial.judge_change(exact[1], found[1])
        agreement = self._trial.describe_agreement(exact[0], found[0])
        which = f"{len(self._texts)} {self._whose} {self._trial.noun}"
        return f"On {which}, {agreement}. {change}", is_broken


class StepFileTrial(TaskTrial):
    """A step file shows the inputs of its matmuls for a whole text in one call."""

    _trial: Any  # A language model's.

    @counting_unspelled(report=False)
    @truncating()
    def calibrate(self, exported: Any, thorough: bool) -> None:
        texts, rows = self._texts[:_CALIBRATION_SAMPLES], _MAX_ROWS
        if thorough:
            continued = self._trial.continued(exported, self._texts)
            texts, rows = [*self._texts[: len(continued)], *continued], _MAX_ROWS_COMPENSATING
        sizes, tokenizer = exported.manifest[STEP_FILE], exported.tokenizer
        empty = np.zeros((1, sizes["key_heads"], 0, sizes["head_dim"]), np.float32)
        past = {name: empty for name in exported.engine.dtypes if name.startswith("past_")}
        most = min(rows // len(texts), exported.max_length)
        for row in map(tokenizer.frame.unclosed, tokenizer.encode_batch(texts)):
            if (ids := np.array([row[:most]], np.int64)).size:
                exported.engine.run({"input_ids": ids, "attention_mask": ids * 0 + 1} | past)


class ModelTrial:
    """Any other model is tried on one batch: the caller's, or the one that verified it."""

    prefers_blocks, rows_per_step = True, 64

    def __init__(self, source: Path, batch: Any) -> None:
        self._whose, self._batch = "your sample", batch
        if batch is None:
            with np.load(sample_path(source)) as file:
                self._whose, self._batch = "random inputs", dict(file)

    def calibrate(self, exported: Any, thorough: bool) -> None:
        exported.predict(self._batch)

    def describe_fitting(self, thorough: bool) -> str:
        return " It was fitted on the same."

    def measure(self, exported: Any) -> Any:
        outputs = exported.predict(self._batch)
        return np.concatenate(
            [np.ravel(x) for x in (outputs.values() if isinstance(outputs, dict) else [outputs])]
        )

    def compare(self, exact: Any, found: Any) -> tuple[str, bool]:
        change, is_broken = judge_outputs(exact, found)
        return f"It was tried on {self._whose}. {change}", is_broken


class SequenceTrial(ModelTrial):
    """A search with no tokenizer is tried on one batch of sources."""

    prefers_blocks, rows_per_step = False, 16

    def calibrate(self, exported: Any, thorough: bool) -> None:
        self.measure(exported)

    def measure(self, exported: Any) -> Any:
        sources = self._batch[SOURCES] if isinstance(self._batch, dict) else self._batch
        return exported.generate(sources, return_scores=True, do_sample=False, **GREEDY_MEAN)

    def compare(self, exact: Any, found: Any) -> tuple[str, bool]:
        same = sum(a.ids == b.ids for a, b in zip(exact, found, strict=True))
        losses = (-np.mean([x.score for x in results]) for results in (exact, found))
        change, is_broken = SearchTrial().judge_change(*losses)
        return f"On {self._whose}, {same} of {len(exact)} results are the same. {change}", is_broken


def matmul_inputs(source: Path, trial: TaskTrial | ModelTrial, thorough: bool) -> dict[str, Any]:
    """By the name of each matmul's weight, some of the rows that it is given."""
    model, probed = ir.load(source), source.with_name("probed.onnx")
    probes = add_probes(model, trial.rows_per_step)
    fix_names(model)
    ir.save(model, probed)  # It refers to the same file of weights.
    exported: Any = open_export(probed, frugal=True)
    run, most = exported.engine.run, _MAX_ROWS_COMPENSATING if thorough else _MAX_ROWS
    seen: dict[str, list[Any]] = {name: [] for name in probes}

    def recording(feeds: Any) -> Any:
        outputs = run(feeds)
        for name, matmul in probes.items():
            rows = outputs.pop(name).reshape(-1, matmul.num_inputs)
            is_new = np.append(True, (rows[1:] != rows[:-1]).any(axis=1))[: len(rows)]
            seen[name].append(rows[is_new].astype(ml_dtypes.bfloat16 if thorough else np.float32))
        return outputs

    exported.engine.run = recording
    trial.calibrate(exported, thorough)
    samples = {}
    for name, matmul in probes.items():
        if len(rows := np.concatenate(seen.pop(name))):
            samples[str(matmul.weight.name)] = rows[:: -(-len(rows) // most)].copy()
    return samples
