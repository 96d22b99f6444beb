"""Measure the time and the peak memory of `keras-xformer export`, from a checkpoint on disk.

    python benchmarks/export_cost.py WORK_FOLDER [CASE ...]

It needs Linux and transformers. `billion` has random weights in the shape of Llama-3.2-1B, and
SmolLM2's tokenizer, filled up to that vocabulary.

Each case is exported on TensorFlow, on JAX with TensorFlow hidden, and by the release of this
package that the Python in --baseline has.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import model_files
from engines import MODELS

CASES = ("smollm2", "smollm2.int8", "billion.int8", "billion")
WAYS = ("baseline", "tensorflow", "jax")

# As `sitecustomize.py`, it also reaches any process that the command starts.
HIDING = "import sys\nsys.modules.update(tensorflow=None, tensorflow_text=None, tf2onnx=None)\n"


def write_billion(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODELS["smollm2"])
    tokenizer.add_tokens([f"<spare {n}>" for n in range(len(tokenizer), 128_256)])
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer),
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        max_position_embeddings=131_072,
        tie_word_embeddings=True,
        bos_token_id=tokenizer.bos_token_id,
        eos_token_id=tokenizer.eos_token_id,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def checkpoint(name, work):
    if name == "smollm2":
        return model_files.checkpoint(name)
    if not (folder := work / name).exists():
        # In another process, since a child's peak begins at its parent's.
        writer = multiprocessing.Process(target=write_billion, args=[folder])
        writer.start()
        writer.join()
    return folder


def cost(python, variables, folder, *arguments):
    """The command's seconds, and a description with its processor time and peak memory."""
    began = time.monotonic()
    command = [python, "-m", "keras_xformer", *map(str, arguments)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL}
    # In `folder`, since `-m` would find this checkout before another Python's own package.
    with subprocess.Popen(command, cwd=folder, env=os.environ | variables, **pipes) as process:
        process.stdin.write(b"The cat\n")
        process.stdin.close()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{arguments[0]}` failed.")
    seconds, busy = time.monotonic() - began, usage.ru_utime + usage.ru_stime
    peak = usage.ru_maxrss * 1024 / 1e9
    return seconds, f"{seconds:.1f} s ({busy:.1f} s of processor time) and {peak:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    parser.add_argument("--baseline", type=os.path.abspath, metavar="PYTHON")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    arguments = parser.parse_args()
    (folder := arguments.work.absolute() / "export_cost").mkdir(parents=True, exist_ok=True)
    (hiding := folder / "hiding").mkdir(exist_ok=True)
    (hiding / "sitecustomize.py").write_text(HIDING)
    paths = os.pathsep.join([str(hiding), os.environ.get("PYTHONPATH", "")])
    setups = {
        "baseline": (arguments.baseline, {"KERAS_BACKEND": "tensorflow"}),
        "tensorflow": (sys.executable, {"KERAS_BACKEND": "tensorflow"}),
        "jax": (sys.executable, {"KERAS_BACKEND": "jax", "PYTHONPATH": paths}),
    }
    for case in arguments.cases or CASES:
        name, _, kind = case.partition(".")
        source, times = checkpoint(name, folder), {}
        for way in (x for x in WAYS if x in arguments.ways and setups[x][0]):
            path, options = folder / f"{case}.{way}.onnx", ("--quantize", kind) if kind else ()
            times[way], exporting = cost(*setups[way], folder, "export", source, path, *options)
            _, generating = cost(*setups[way], folder, "predict", path, "--max-new-tokens", 16)
            if way != "baseline" and "baseline" in times:
                exporting += (
                    f", which is {times[way] / times['baseline']:.2f} of the baseline's time"
                )
            size = model_files.size_of(path)
            print(
                f"{case}, {way}: {size / 1e6:.0f} MB, exported in {exporting}. "
                f"Opening it and writing 16 tokens take {generating}.",
                flush=True,
            )


if __name__ == "__main__":
    main()
