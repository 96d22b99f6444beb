"""Turning a verified ONNX file into its int8 form, and measuring what that costs."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from keras_xformer.exporting.onnx_graph.editing import merge_duplicates
from keras_xformer.exporting.onnx_graph.quantization import add_probes, quantize
from keras_xformer.exporting.onnx_saving import save_onnx
from keras_xformer.runtime.exported import open_export
from keras_xformer.runtime.manifest import MANIFEST, read_manifest, write_manifest
from keras_xformer.tasks import TASKS
from keras_xformer.text.coverage import counting_unspelled
from keras_xformer.text.subwords import is_blank

_log = logging.getLogger(__name__)

MAX_SAMPLES = 200
_CALIBRATION_SAMPLES = 16

_USUAL_SAMPLES = """\
The cat got fat.
Why was my card declined at the station this morning?
On 14 March, the council of Lisbon approved a budget of 1.3 billion euros.
I loved the first half, but the ending made no sense at all.
Water boils at a lower temperature high in the mountains, so pasta takes longer to cook.
Please send the report to the Toronto office before Friday.
Two children are playing with a red ball on the beach.
"We did not expect this result," the minister told reporters.
Researchers at the University of Nairobi have found a new kind of frog.
Turn left after the bridge, and then follow the river for about two miles.
Shares fell by 4% after the company warned of lower profits.
What a wonderful surprise!
""".splitlines()


def usable_samples(samples: Sequence[Any]) -> list[Any]:
    """The first texts that are not blank."""
    texts = [x for x in samples if not all(map(is_blank, [x] if isinstance(x, str) else x))][
        :MAX_SAMPLES
    ]
    if not texts:
        raise ValueError("The `sample` holds no text.")
    return texts


def write_int8(source: Path, path: Path, samples: Sequence[Any] | None) -> None:
    """Quantise the task in the float32 file `source`, and report on standard error."""
    texts = samples or _USUAL_SAMPLES
    inputs = _product_inputs(source, texts[:_CALIBRATION_SAMPLES])
    model = ir.load(source)
    kept = quantize(model, inputs)
    merge_duplicates(model)
    common.RemoveUnusedNodesPass()(model)
    fields = read_manifest(model.metadata_props[MANIFEST]) | {"quantized": "int8"}
    model.metadata_props[MANIFEST] = write_manifest(**fields)
    save_onnx(model, path)
    del model
    exact, found = (_answers(open_export(file), texts) for file in (source, path))
    verdict = TASKS[fields["task"]].describe_agreement(exact, found)
    share = _size(path) / _size(source)
    _log.info(
        f"In int8 it is {share:.0%} of the size, with {kept} sensitive matrices left in float32. "
        f"On {len(texts)} {'of your' if samples else 'built-in English'} texts, {verdict}. "
        f"It was fitted on the first {len(texts[:_CALIBRATION_SAMPLES])} of them."
    )


def _product_inputs(source: Path, texts: Sequence[Any]) -> dict[str, Any]:
    model, probed = ir.load(source), source.with_name("probed.onnx")
    # A search's loop runs once for each token, and an encoder's once for a whole text.
    is_search = "num_beams" in (value.name for value in model.graph.inputs)
    collect = add_probes(model, rows_per_step=8 if is_search else 64)
    save_onnx(model, probed)
    exported: Any = open_export(probed)
    run, runs = exported.engine.run, []

    def recording(feeds: Any) -> Any:
        outputs = run(feeds)
        runs.append({name: x[:: len(x) // 64 + 1].copy() for name, x in outputs.items()})
        return {name: outputs[name] for name in exported.output_axes}

    exported.engine.run = recording
    _answers(exported, texts, batch_size=1)  # So that no row is padding.
    return collect(runs)


@counting_unspelled(report=False)
def _answers(exported: Any, texts: Sequence[Any], **options: Any) -> Any:
    spec = TASKS[exported.task]
    return getattr(exported, exported.main_method)(texts, **spec.repeatable_options, **options)


def _size(path: Path) -> int:
    return sum(file.stat().st_size for file in (path, Path(f"{path}.data")) if file.exists())
