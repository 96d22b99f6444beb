"""Us and our peers, each training the same shape of model. `training.py` runs each in a process.

    python benchmarks/trainers.py ENGINE JOB_FILE

For each line that it reads, it trains on the job's batches once, and answers with the time.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np

DROPOUT = 0.1


class Rounds:
    """Waits for each turn, and reports on it."""

    def begin(self):
        if not sys.stdin.readline():
            sys.exit()
        self._began = time.perf_counter()

    def end(self, loss, peak):
        seconds = time.perf_counter() - self._began
        peak_of = "process" if peak is None else "gpu"
        if peak is None:
            status = Path("/proc/self/status").read_text()
            peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        answer = {"seconds": seconds, "loss": loss, "peak": peak, "peak_of": peak_of}
        print(json.dumps(answer), flush=True)


def gpu_peak():
    """The most bytes that Keras's backend has held on the GPU, or None if there is no GPU."""
    import keras

    if keras.config.backend() == "jax":
        import jax

        return (jax.local_devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
    import tensorflow as tf

    gpus = tf.config.list_physical_devices("GPU")
    return tf.config.experimental.get_memory_info("GPU:0")["peak"] if gpus else None


def in_keras(model, batches):
    """Plain `model.fit`, on batches that are ready, with an epoch for each round."""
    import keras

    from keras_xformer.training.datasets import TaskDataset

    class Ready(TaskDataset):
        def __len__(self):
            return len(batches)

        def __getitem__(self, index):
            source, target, labels = batches[index]
            return (source, target), labels

    rounds = Rounds()
    turns = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: rounds.begin(),
        on_epoch_end=lambda _, logs: rounds.end(logs["loss"], gpu_peak()),
    )
    model.fit(Ready(None, 0), epochs=100, shuffle=False, verbose=0, callbacks=[turns])


def preset_translator(job):
    """A preset with its whole default recipe, metrics included."""
    import keras_xformer as kx
    from keras_xformer.inputs.subwords import SPECIAL_PIECES, Style, assemble

    # Only the vocabulary's size matters.
    pieces = [*SPECIAL_PIECES, *map(str, range(job["vocabulary"] - len(SPECIAL_PIECES)))]
    tokenizer = kx.Tokenizer(assemble(pieces, Style()).to_str())
    sizes = {"num_layers": job["layers"], "width": job["width"], "intermediate_dim": job["inner"]}
    sizes |= {"num_heads": job["heads"], "dropout": job.get("dropout", DROPOUT)}
    model = kx.Translator(tokenizer, job["preset"], **sizes, dtype=job["policy"])
    model.compile()
    return model


def translator(job, batches):
    if job.get("without_tensorflow"):
        sys.modules["tensorflow"] = None
    in_keras(preset_translator(job), batches)


def pytorch(job, batches, compiled=False):
    """`torch.nn.Transformer`, with the presets' tied embedding, dropout, loss and optimizer."""
    import torch
    from torch import nn
    from torch.nn import functional

    device, width = "cuda" if torch.cuda.is_available() else "cpu", job["width"]
    if job.get("needs_gpu") and device != "cuda":
        sys.exit(f"PyTorch {torch.__version__} finds no GPU. Install a build with CUDA.")
    dropout = job.get("dropout", DROPOUT)
    sizes = (width, job["heads"], job["layers"], job["layers"], job["inner"], dropout)
    network = nn.Transformer(*sizes, batch_first=True, norm_first=job["preset"] == "tiny")
    for module in list(network.modules()):  # The paper drops only each sublayer's output.
        if isinstance(module, nn.MultiheadAttention):
            module.dropout = 0.0
        elif hasattr(module, "linear1"):
            module.dropout = nn.Identity()
    embedding = nn.Embedding(job["vocabulary"], width)
    nn.init.normal_(embedding.weight, std=width**-0.5)
    weights = list(nn.ModuleList([network, embedding]).to(device).parameters())
    optimizer = torch.optim.AdamW(weights, 3e-4, (0.9, 0.98), weight_decay=0.05, fused=True)
    longest = max(x.shape[1] for batch in batches for x in batch)
    angles = torch.arange(longest)[:, None] * 1e4 ** (-torch.arange(0, width, 2) / width)
    positions = torch.stack([angles.sin(), angles.cos()], dim=2).flatten(1).to(device)

    def embed(ids):
        return functional.dropout(embedding(ids) * width**0.5 + positions[: ids.shape[1]], dropout)

    def loss_of(source, target, labels):
        future = torch.ones(target.shape[1], target.shape[1], dtype=bool, device=device).triu(1)
        masks = {"src_key_padding_mask": source == 0, "memory_key_padding_mask": source == 0}
        with torch.autocast(device, torch.bfloat16, enabled=job["policy"] != "float32"):
            x = network(embed(source), embed(target), tgt_mask=future, tgt_is_causal=True, **masks)
            logits = x.flatten(0, 1) @ embedding.weight.T
            options = {"ignore_index": 0, "label_smoothing": 0.1}
            return functional.cross_entropy(logits, labels.flatten(), **options)

    compiler = job.get("compiler", "inductor")
    step = torch.compile(loss_of, dynamic=False, backend=compiler) if compiled else loss_of

    ready = [[torch.from_numpy(x).to(device, torch.long) for x in batch] for batch in batches]
    rounds = Rounds()
    while True:
        rounds.begin()
        total = 0
        for batch in ready:
            loss = step(*batch)
            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(weights, 1.0)
            optimizer.step()
            total += loss.detach()
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else None
        rounds.end(float(total) / len(batches), peak)


ENGINES = {
    "translator": translator,
    "torch": pytorch,
    "torch-compiled": lambda *arguments: pytorch(*arguments, compiled=True),
}

if __name__ == "__main__":
    with np.load(sys.argv[2]) as file:
        job = json.loads(str(file["job"]))
        arrays = [file[f"arr_{i}"] for i in range(len(file) - 1)]
    ENGINES[sys.argv[1]](job, [arrays[i : i + 3] for i in range(0, len(arrays), 3)])
