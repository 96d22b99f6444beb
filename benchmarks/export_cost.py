"""Measure the time and the peak memory of `keras-xformer export`, from a checkpoint on disk.

    python benchmarks/export_cost.py WORK_FOLDER [CASE ...]

It needs Linux and transformers. `billion` has random weights in the shape of Llama-3.2-1B, and
SmolLM2's tokenizer, filled up to that vocabulary.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

from huggingface_hub import snapshot_download

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = ("smollm2", "smollm2.int8", "billion.int8", "billion")


def write_billion(folder):
    import torch
    import transformers

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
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
        return snapshot_download(SMOLLM, allow_patterns=["*.json", "model.safetensors"])
    if not (folder := work / name).exists():
        # In another process, since a child's peak begins at its parent's.
        writer = multiprocessing.Process(target=write_billion, args=[folder])
        writer.start()
        writer.join()
    return folder


def cost(*arguments):
    began = time.monotonic()
    command = [sys.executable, "-m", "keras_xformer", *map(str, arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE) as process:
        process.stdin.write(b"The cat\n")
        process.stdin.close()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{arguments[0]}` failed.")
    return f"{time.monotonic() - began:.0f} s and {usage.ru_maxrss * 1024 / 1e9:.2f} GB"


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="*", help=f"any of {', '.join(CASES)}")
    arguments = parser.parse_args()
    (folder := arguments.work / "export_cost").mkdir(parents=True, exist_ok=True)
    for case in arguments.cases or CASES:
        name, _, kind = case.partition(".")
        path, options = folder / f"{case}.onnx", ("--quantize", kind) if kind else ()
        exporting = cost("export", checkpoint(name, folder), path, *options)
        size = sum(part.stat().st_size for part in folder.glob(f"{path.name}*"))
        generating = cost("predict", path, "--max-new-tokens", 16)
        print(
            f"{case}: {size / 1e6:.0f} MB, exported in {exporting}. "
            f"Opening it and writing 16 tokens take {generating}.",
            flush=True,
        )


if __name__ == "__main__":
    main()
