"""The parts of `gpu.py`. Each takes a `Report` and fills it in.

A part that must stop before it is done raises `TimeoutError`.
"""

import contextlib
import importlib.util
import io
import itertools
import json
import re
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import keras
import numpy as np
import trainers
import training
from jax import numpy as jnp

import keras_xformer as kx
from keras_xformer.backend.jax_gpu import compiler_options
from keras_xformer.data.spans import Span
from keras_xformer.layers.attention import attend, causal_mask, flash_attend, merge_masks
from keras_xformer.models import model_class
from keras_xformer.tasks import TASKS

WORDS = {"red": "rot", "big": "groß", "cat": "katze", "dog": "hund"}
SOURCES = [" ".join(words) for words in itertools.permutations(WORDS, 2)]
TARGETS = [" ".join(map(WORDS.get, text.split())) for text in SOURCES]

# All small models have these sizes, so that they share what JAX compiles to build them.
SMALL_JOB = {"layers": 1, "width": 16, "heads": 4, "inner": 16, "vocabulary": 300, "dropout": 0.0}


def data_folder(report, name):
    """The real data set or, with `--small`, made-up files under the same names."""
    if not report.small:
        return report.data / name
    folder = report.output / "made-up"
    folder.mkdir(exist_ok=True)
    stems = ["train", *(f"{x}.lc.norm.tok" for x in ("train", "val", "test_2016_flickr"))]
    for stem, (side, lines) in itertools.product(stems, {"en": SOURCES, "de": TARGETS}.items()):
        (folder / f"{stem}.{side}").write_text("\n".join(lines), "utf-8")
    (folder / "input.txt").write_text("\n".join(SOURCES * 2), "utf-8")
    return folder


def spread(values):
    return {"median": float(np.median(values)), "min": min(values), "max": max(values)}


def inspect(compiled):
    """What XLA made of a function. Keras falls back without a word, so only the HLO can tell."""
    kernels = re.findall(r'custom_call_target="(__cudnn\$fmha\w*)"', compiled.as_text())
    backward = sum("Backward" in name for name in kernels)
    return {
        "flash_kernels": {"forward": len(kernels) - backward, "backward": backward},
        "temporary_bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


# Flash attention.


class Attention(NamedTuple):
    batch: int
    length: int
    causal: bool
    padded: bool
    heads: int = 8
    key_heads: int = 8
    head_dim: int = 64


ATTENTION_CASES = {
    "sentences": Attention(512, 37, causal=False, padded=True),
    "sentences, causal": Attention(512, 37, causal=True, padded=True),
    "128": Attention(128, 128, causal=False, padded=True),
    "512": Attention(32, 512, causal=False, padded=True),
    "512, causal": Attention(32, 512, causal=True, padded=True),
    "4096": Attention(4, 4096, causal=False, padded=True),
    "4096, causal, no padding": Attention(4, 4096, causal=True, padded=False),
    "grouped heads of 128": Attention(8, 1024, True, True, key_heads=2, head_dim=128),
}
SMALL_ATTENTION = Attention(2, 11, causal=True, padded=True, heads=4, key_heads=2, head_dim=8)
TOLERANCE = 0.02  # Of the relative L2 error. bfloat16 rounds each number by up to 0.004.


def flash(report):
    """Attention's forward and backward pass in bfloat16, by both paths, and in float32."""
    cases = {"small": SMALL_ATTENTION} if report.small else ATTENTION_CASES
    rounds, calls = (2, 1) if report.small else (7, 20)
    report.target = f"cuDNN's kernel runs in each case, within {TOLERANCE} of float32"
    report.settings = {"rounds": rounds, "calls": calls}
    report.settings["cases"] = {name: case._asdict() for name, case in cases.items()}
    for name, case in cases.items():
        with report.case(name):
            report.figures[name] = compare_paths(case, rounds, calls)
    report.met = all(x["flash_kernel_used"] and x["agrees"] for x in report.figures.values())


def compare_paths(case, rounds, calls):
    generator = np.random.default_rng(0)
    arrays = [  # Queries, keys, values, and the gradient of the outputs.
        generator.normal(size=(case.batch, heads, case.length, case.head_dim)).astype(jnp.bfloat16)
        for heads in (case.heads, case.key_heads, case.key_heads, case.heads)
    ]
    real = np.ones((case.batch, 1, 1, case.length), bool)
    # On the right and on the left, where a causal query has no key to attend to.
    real[0, ..., -case.length // 3 :] = real[1, ..., : case.length // 3] = False
    padding = real if case.padded else None

    def explicit(q, k, v, padding):
        past = causal_mask(case.length, case.length, 0) if case.causal else None
        return attend(q, k, v, merge_masks(padding, past), lambda x: x, training=True)[0]

    def fused(q, k, v, padding):
        return flash_attend(q, k, v, padding, case.causal)

    def compile_pass(path, inputs):
        def both_ways(q, k, v, upstream, padding):
            outputs, backward = jax.vjp(lambda *x: path(*x, padding), q, k, v)
            return outputs, *backward(upstream)

        return jax.jit(both_ways, compiler_options=compiler_options()).lower(*inputs).compile()

    half = jax.device_put([*arrays, padding])
    full = jax.device_put([*(x.astype("float32") for x in arrays), padding])
    with jax.default_matmul_precision("highest"):  # A GPU's default is TF32.
        exact = compile_pass(explicit, full)(*full)
    paths = {"flash": compile_pass(fused, half), "explicit": compile_pass(explicit, half)}
    results = {name: path(*half) for name, path in paths.items()}
    figures = {
        name: inspect(path) | {"error_to_float32": relative_errors(results[name], exact)}
        for name, path in paths.items()
    }

    def seconds(path):
        began = time.perf_counter()
        for _ in range(calls):
            result = path(*half)
        jax.block_until_ready(result)
        return (time.perf_counter() - began) / calls

    times = [{name: seconds(path) for name, path in paths.items()} for _ in range(rounds)]
    for name in paths:
        figures[name]["seconds"] = spread([x[name] for x in times])
    return figures | {
        "flash_kernel_used": all(figures["flash"]["flash_kernels"].values()),
        "agrees": all(x < TOLERANCE for x in figures["flash"]["error_to_float32"].values()),
        "error_to_explicit": relative_errors(results["flash"], results["explicit"]),
        "speed_ratio_to_explicit": spread([x["explicit"] / x["flash"] for x in times]),
    }


def relative_errors(found, expected):
    names, errors = ("outputs", "query_gradient", "key_gradient", "value_gradient"), {}
    for name, *pair in zip(names, found, expected, strict=True):
        a, b = (np.asarray(x).astype("float64") for x in pair)
        errors[name] = float(np.linalg.norm(a - b) / np.linalg.norm(b))
    return errors


# Each task in bfloat16.

EXAMPLES = {
    "translate": (SOURCES, TARGETS),
    "tag": (SOURCES, [[Span(0, 3, text[:3])] for text in SOURCES]),
    "classify": (SOURCES, ["cat" if "cat" in text else "other" for text in SOURCES]),
    "generate": (["\n".join(SOURCES)],),
    "embed": (SOURCES, TARGETS),
    "regress": (SOURCES, [float(len(text)) for text in TARGETS]),
    "answer": (["first?"] * len(SOURCES), SOURCES, [text.split()[0] for text in SOURCES]),
    "fill": (["red cat"] * 64,),  # One text, so that each epoch's new masks change the loss little.
    "classify-image": ([np.eye(8), np.ones((8, 8))], ["line", "blank"]),
    "transcribe": ([(np.sin(np.arange(4000) / x), 16000) for x in (2, 9)], ["red", "cat"]),
}


def tasks(report):
    """A few steps of each task on one batch. The loss must fall."""
    sizes = {"num_layers": 1, "width": 16, "intermediate_dim": 16} if report.small else {}
    options = {"preset": "tiny", **sizes, "dropout": 0.0, "dtype": "mixed_bfloat16"}
    steps = 4 if report.small else 20
    report.target = "Each task's loss falls in bfloat16, and its weights stay finite"
    optimizer = "sgd" if report.small else "default"  # AdamW takes twice as long to compile.
    report.settings = options | {"steps": steps, "optimizer": optimizer}
    tokenizer = kx.Tokenizer.train(SOURCES + TARGETS, vocabulary_size=300)
    for name, task in TASKS.items():
        with report.case(name):
            if name not in EXAMPLES:
                raise KeyError(f"The task {name!r} has no data. Add some to `EXAMPLES`.")
            keras.utils.set_random_seed(0)
            data = EXAMPLES[name]
            own = {"tokenizer": tokenizer} if task.methods.has_tokenizer else {"image_size": 8}
            model = model_class(task)(**own, **task.training.head_arguments(data), **options)
            if report.small:
                model.compile(keras.optimizers.SGD(0.01))
            else:
                model.compile(learning_rate=0.001)
            history = model.fit(task.training.dataset(model, data), epochs=steps, verbose=0).history
            report.figures[name] = {
                "compute_dtype": model.network.compute_dtype,
                "weight_dtypes": sorted({weight.dtype for weight in model.trainable_weights}),
                "finite": all(np.isfinite(x).all() for x in model.get_weights()),
                "losses": history["loss"],
            }
    found = report.figures.values()
    report.met = all(x["finite"] and x["losses"][-1] < x["losses"][0] for x in found)


# The `base` translator.


def base(report):
    """Training beside `torch.nn.Transformer`, each engine in its own process, in turns."""
    # Each engine compiles each shape, which takes most of the time. So there are only two.
    steps, tokens, rounds, places = 40, 25_000, 7, (0.25, 0.75)
    job = training.BASE | {"compiler": "inductor", "needs_gpu": True, "without_tensorflow": True}
    if report.small:  # On a CPU, inductor would spend minutes in a C++ compiler.
        job |= SMALL_JOB | {"compiler": "eager", "needs_gpu": False}
        steps, tokens, rounds, places = 2, 16, 2, (0.5,)
    report.target = "At least as fast as compiled PyTorch"
    report.settings = job | {"steps": steps, "batch_tokens": tokens, "rounds": rounds}
    folder = data_folder(report, "multi30k")
    batches = training.corpus_batches(folder, job["vocabulary"], steps, tokens, places)
    report.settings["shapes"] = sorted({batch[0].shape for batch in batches})

    deadline = report.deadline - 5  # Leaves time to end the processes.
    engines = ["torch-compiled"] if report.small else ["torch-compiled", "translator"]
    answers = training.measure(job, batches, engines, rounds, deadline=deadline)
    if report.small:  # A new process would spend 10 seconds on what this one has loaded already.
        answers["translator"] = measure_here(job, batches, rounds)
    report.settings["in_turns"] = not report.small
    peer = np.array([x["seconds"] for x in answers["torch-compiled"]])
    for engine, own in answers.items():
        seconds = np.array([x["seconds"] for x in own])
        report.figures[engine] = {
            "speed_ratio_to_compiled_torch": spread(peer / seconds),
            "tokens_a_second": spread(training.real_tokens(batches) / seconds),
            "teraflops": spread(training.flops(job, batches) / seconds / 1e12),
            "losses": [x["loss"] for x in own],
            "peak_bytes": own[-1]["peak"],
            "peak_of": own[-1]["peak_of"],
        }
    ours = report.figures["translator"]
    is_quicker = ours["speed_ratio_to_compiled_torch"]["median"] >= 1
    report.met = is_quicker and bool(np.isfinite(ours["losses"]).all())


def measure_here(job, batches, rounds):
    """The translator's answers as `training.measure` gives them, but from this process."""
    with (
        mock.patch("sys.stdin", io.StringIO("\n" * (1 + rounds))),
        contextlib.redirect_stdout(io.StringIO()) as answers,
        contextlib.suppress(SystemExit),  # An engine exits when its input ends.
    ):
        trainers.translator(job, batches)
    return [*map(json.loads, answers.getvalue().splitlines()[1:])]


def memory(report):
    """A forward and backward pass at each length. The optimizer's state would add a constant."""
    job = training.BASE | (SMALL_JOB if report.small else {})
    rows, lengths = (1, (128, 256)) if report.small else (4, (512, 1024, 2048, 4096))
    report.target = "Linear memory: a growth exponent of at most 1.1"
    report.settings = job | {"rows": rows, "lengths": lengths}
    model = trainers.preset_translator(job)
    network = model.network

    def loss_of(weights, state, source, target, labels):
        logits, _ = network.stateless_call(weights, state, [source, target], training=True)
        return model.loss(labels, logits)

    step = jax.jit(jax.value_and_grad(loss_of), compiler_options=compiler_options())
    variables = network.trainable_variables, network.non_trainable_variables
    weights, state = ([x.value for x in group] for group in variables)
    found = report.figures["lengths"] = {}
    for length in lengths:  # Rising, so the peak so far is this length's.
        batch = training.long_batches(job["vocabulary"], length, rows)[0]
        compiled = step.lower(weights, state, *batch).compile()
        found[length] = inspect(compiled)
        found[length]["loss"] = float(jax.block_until_ready(compiled(weights, state, *batch))[0])
        found[length]["gpu_peak_bytes"] = trainers.gpu_peak()
    short, long = (found[length]["temporary_bytes"] for length in lengths[-2:])
    exponent = float(np.log(long / short) / np.log(lengths[-1] / lengths[-2]))
    report.figures["growth_exponent"] = exponent  # 1 is linear, and 2 quadratic.
    report.met = exponent <= 1.1


# The recipes.


class StopInTime(keras.callbacks.Callback):
    """Leaves `fit` between epochs, where `TrainingRun` has just saved. One epoch always runs.

    Setting `stop_training` would not do: the run would count as finished, and never resume.
    """

    def __init__(self, report):
        super().__init__()
        self.began, self.deadline, self.epochs = report.began, report.training_deadline, []
        report.figures["epochs_of_this_call"] = self.epochs

    def on_epoch_begin(self, epoch, logs=None):
        if self.epochs and time.monotonic() >= self.deadline:
            raise TimeoutError(f"It stopped after epoch {epoch} of {self.params['epochs']}.")

    def on_epoch_end(self, epoch, logs=None):
        figures = {name: float(x) for name, x in logs.items()}
        self.epochs.append({"epoch": epoch + 1, "seconds": time.monotonic() - self.began} | figures)


def recipe(report, data, *flags):
    """Run the example of the part's name."""
    script = f"examples/{report.part}.py"
    folder = report.output / (f"{report.part}-small" if report.small else report.part)
    arguments = [*map(str, (data, folder, *flags))]
    report.settings = {"script": script, "arguments": arguments}
    # By its path, because `benchmarks` has a `multi30k` too.
    spec = importlib.util.spec_from_file_location("recipe", Path(__file__).parents[1] / script)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    report.figures.update(example.main(arguments, [StopInTime(report)]))


def multi30k(report):
    report.target = "41.0 BLEU on test_2016_flickr.lc.norm.tok"
    flags = ("--epochs", 2, "--num-layers", 1, "--small") if report.small else ()
    recipe(report, data_folder(report, "multi30k"), *flags)
    report.met = report.figures["bleu"] >= 41.0


def shakespeare(report):
    report.target = "A validation loss of 1.47"
    flags = ("--small",) if report.small else ()
    recipe(report, data_folder(report, "tinyshakespeare") / "input.txt", *flags)
    report.met = report.figures["validation_loss"] <= 1.47
