"""Each side of the rows of `everyday.py` that train or read, written as its user would write it.

A side takes the job and returns a function that does it once. That may return figures by name.
Keras is imported before our package, as sorted imports have it.
"""

import functools
import math
import time
import types

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
DROPOUT = 0.1


def fit_classifier(job):
    import keras

    import keras_xformer as kx

    keras.utils.set_random_seed(0)
    model = kx.Classifier.from_pretrained(MINILM, labels=job["labels"])
    model.compile()
    clock = time.process_time if job["cpu_time"] else time.perf_counter

    def run():
        began, ends = clock(), []
        note = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: ends.append(clock())
        )
        model.fit(*columns(job["train"]), verbose=0, callbacks=[note])
        facts = {"seconds to the end of step 1": ends[0] - began}
        if "test" in job:
            facts["accuracy"] = model.score(*columns(job["test"]))["accuracy"]
        return facts

    return run


def columns(rows):
    return map(list, zip(*rows, strict=True))


def train_in_pytorch(model, batches, rate):
    """What `Trainer` does by default, without its bookkeeping."""
    import torch
    from transformers import get_linear_schedule_with_warmup

    weights = [weight for weight in model.parameters() if weight.requires_grad]
    optimizer = torch.optim.AdamW(weights, rate, weight_decay=0.0, fused=True)
    schedule = get_linear_schedule_with_warmup(optimizer, 0, len(batches))
    model.train()
    for batch in batches:
        model(**batch).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def transformers_classifier(job):
    import torch
    import transformers
    from transformers.trainer_pt_utils import get_length_grouped_indices

    torch.manual_seed(0)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        MINILM, num_labels=len(job["labels"])
    )

    def batches(rows):
        texts, labels = columns(rows)
        ids = tokenizer(texts, truncation=True).input_ids
        order = get_length_grouped_indices([*map(len, ids)], 32, mega_batch_mult=50)
        examples = [{"input_ids": ids[i], "labels": job["labels"].index(labels[i])} for i in order]
        starts = range(0, len(examples), 32)
        return [tokenizer.pad(examples[i : i + 32], return_tensors="pt") for i in starts]

    def run():
        train_in_pytorch(model, batches(job["train"]), 1e-4)
        if "test" not in job:
            return None
        with torch.no_grad():
            right = [model.eval()(**x).logits.argmax(1) == x.labels for x in batches(job["test"])]
        return {"accuracy": float(torch.cat(right).float().mean())}

    return run


def fit_lora(job):
    import keras  # noqa: F401

    import keras_xformer as kx

    model = kx.from_pretrained(SMOLLM)
    model.enable_lora(8)
    model.compile()

    def run():
        sizes = {"steps": job["steps"], "length": job["length"]}
        model.fit(model.dataset([job["text"]], job["rows"], **sizes), verbose=0)

    return run


def peft_lora(job):
    import peft
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM, dtype="float32")
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear")
    model = peft.get_peft_model(model, config)

    def run():
        shape = (job["steps"], job["rows"], job["length"])
        ids = torch.tensor(tokenizer(job["text"]).input_ids[: math.prod(shape)]).reshape(shape)
        train_in_pytorch(model, [{"input_ids": x, "labels": x} for x in ids], 1e-4)

    return run


def fit_task(job):
    import keras  # noqa: F401
    from task_sides import keras_model

    model = keras_model(job)
    model.compile()
    given = [*columns(job["examples"])]
    if len(given) == 3:  # Two columns of texts, and the targets.
        given = [tuple(given[:2]), given[2]]

    def run():
        model.fit(*given, batch_size=job["batch_size"], verbose=0)

    return run


def transformers_task(job):
    """Each batch has examples of like length, as ours have."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(job["path"])
    encode = functools.partial(tokenizer, padding=True, return_tensors="pt")

    def tag(texts, entities):
        batch = encode(texts)
        batch["labels"] = (1 - batch.attention_mask) * -100
        for row, spans in enumerate(entities):
            for start, _, label in spans:
                number = model.config.label2id[f"B-{label}"]
                batch.labels[row, batch.char_to_token(row, start)] = number
        return batch

    def fill(texts):
        collate = transformers.DataCollatorForLanguageModeling(tokenizer)
        return collate([tokenizer(text) for text in texts])

    def regress(pairs, values):
        return {**encode(*columns(pairs)), "labels": torch.tensor(values)}

    def answer(questions, contexts, answers):
        batch, ends = encode(questions, contexts, return_token_type_ids=False), []
        for row, (context, text) in enumerate(zip(contexts, answers, strict=True)):
            start = context.index(text)
            ends.append([batch.char_to_token(row, i, 1) for i in (start, start + len(text) - 1)])
        batch["start_positions"], batch["end_positions"] = torch.tensor(ends).T
        return batch

    def translate(sources, targets):
        batch = encode(sources, text_target=targets)
        batch.labels[batch.labels == tokenizer.pad_token_id] = -100
        return batch

    batch_of = {x.__name__: x for x in (tag, fill, regress, answer, translate)}[job["task"]]
    (kind,) = transformers.AutoConfig.from_pretrained(job["path"]).architectures
    model = getattr(transformers, kind).from_pretrained(job["path"])
    model.config.label2id = {label: i for i, label in model.config.id2label.items()}
    return lambda: train_in_pytorch(model, [batch_of(*x) for x in sorted_batches(job)], 1e-4)


def sentence_transformers_task(job):
    import torch
    from sentence_transformers import SentenceTransformer

    class Scored(torch.nn.Module):
        """What `CosineSimilarityLoss` computes."""

        def __init__(self):
            super().__init__()
            self.encoder = SentenceTransformer(job["path"])

        def forward(self, pairs, scores):
            vectors = (
                self.encoder(self.encoder.preprocess(x))["sentence_embedding"] for x in pairs
            )
            errors = torch.cosine_similarity(*vectors) - torch.tensor(scores) / 5
            return types.SimpleNamespace(loss=errors.square().mean())

    model = Scored()
    batches = [{"pairs": pairs, "scores": scores} for *pairs, scores in sorted_batches(job)]
    return lambda: train_in_pytorch(model, batches, 1e-4)


def sorted_batches(job):
    examples, size = sorted(job["examples"], key=lambda x: len(str(x))), job["batch_size"]
    return [[*columns(examples[i : i + size])] for i in range(0, len(examples), size)]


def read_classes(job):
    import keras_xformer as kx

    return lambda: {"rows": len(kx.read_classes(job["path"])[0])}


def pandas(job):
    import pandas as pd

    return lambda: {"rows": len(pd.read_csv(job["path"]))}


def own_model(job, position, encoder, decoder):
    """What a user writes: Keras's embedding, head, Adam and loss, around someone's blocks."""
    import keras
    import numpy as np
    import tensorflow as tf

    ids = [keras.Input((None,), dtype="int32") for _ in range(2)]
    table = keras.layers.Embedding(job["vocabulary"], job["width"], mask_zero=True)
    context, x = (position(table(side)) for side in ids)
    for _ in range(job["layers"]):
        context = encoder()(context)
    for _ in range(job["layers"]):
        x = decoder()(x, context)
    model = keras.Model(tuple(ids), keras.layers.Dense(job["vocabulary"])(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(3e-4), loss)
    batches = [np.array(batch, "int32") for batch in job["batches"]]

    ids = tf.TensorSpec((None, None), "int32")
    ready = tf.data.Dataset.from_generator(
        lambda: (((source, target), labels) for source, target, labels in batches),
        output_signature=((ids, ids), ids),
    ).apply(tf.data.experimental.assert_cardinality(len(batches)))
    options = tf.data.Options()
    options.autotune.enabled = False  # An epoch's end would often wait a second for its thread.
    ready = ready.with_options(options)
    return model, lambda: {"loss": model.fit(ready, shuffle=False, verbose=0).history["loss"][0]}


def block_sizes(job):
    return {"num_heads": job["heads"], "intermediate_dim": 4 * job["width"], "dropout": DROPOUT}


def our_blocks(job):
    import keras  # noqa: F401

    import keras_xformer as kx

    sizes = block_sizes(job) | {"attention_dropout": job["attention_dropout"]}
    encoder, decoder = (lambda: kx.EncoderBlock(**sizes)), (lambda: kx.DecoderBlock(**sizes))
    return own_model(job, lambda x: kx.PositionalEncoding()(x), encoder, decoder)[1]


def kerashub_blocks(job):
    import keras
    from keras_hub.layers import SinePositionEncoding, TransformerDecoder, TransformerEncoder

    def position(x):
        waves = SinePositionEncoding()
        waves.supports_masking = True
        return keras.layers.Add()([x, waves(x)])

    sizes = block_sizes(job)
    encoder, decoder = (lambda: TransformerEncoder(**sizes)), (lambda: TransformerDecoder(**sizes))
    model, run = own_model(job, position, encoder, decoder)
    for layer in model._flatten_layers():  # Its blocks have one rate for outputs and for weights.
        if isinstance(layer, keras.layers.MultiHeadAttention):
            layer._dropout = layer._dropout_layer.rate = job["attention_dropout"]
    return run
