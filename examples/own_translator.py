"""A translator of your own, on Keras's `TextVectorization`, with beam search and an ONNX file.

python examples/own_translator.py MULTI30K_FOLDER OUTPUT_FOLDER

The folder holds {train,val,test_2016_flickr}.lc.norm.tok.{en,de}, from
https://github.com/multi30k/dataset. `export/sequence_client.py` runs the output on onnxruntime.
"""

import argparse
from pathlib import Path

import keras
import sacrebleu
import tensorflow as tf

import keras_xformer as kx

WIDTH, BATCH_SIZE = 128, 64


class Translator(keras.Model):
    def __init__(self, source_size, target_size, num_layers, **kwargs):
        super().__init__(**kwargs)
        start = keras.initializers.RandomNormal(stddev=WIDTH**-0.5)
        options = {"embeddings_initializer": start, "mask_zero": True}
        self.source_embedding = keras.layers.Embedding(source_size, WIDTH, **options)
        self.target_embedding = keras.layers.ReversibleEmbedding(target_size, WIDTH, **options)
        self.positions = kx.PositionalEncoding(input_scale=WIDTH**0.5)
        self.dropout = keras.layers.Dropout(0.1)
        sizes = {"num_heads": 4, "intermediate_dim": 2 * WIDTH, "normalize_first": True}
        self.encoder = kx.Encoder([kx.EncoderBlock(**sizes) for _ in range(num_layers)])
        self.decoder = kx.Decoder([kx.DecoderBlock(**sizes) for _ in range(num_layers)])

    def call(self, inputs):
        source_ids, target_ids = inputs
        source = self.dropout(self.positions(self.source_embedding(source_ids)))
        target = self.dropout(self.positions(self.target_embedding(target_ids)))
        return self.target_embedding(self.decoder(target, self.encoder(source)), reverse=True)


parser = argparse.ArgumentParser()
parser.add_argument("data", type=Path)
parser.add_argument("output", type=Path)
parser.add_argument("--epochs", type=int, default=6)
parser.add_argument("--num-layers", type=int, default=3)
arguments = parser.parse_args()
train, validation, test = (
    kx.read_parallel(*(arguments.data / f"{part}.lc.norm.tok.{side}" for side in ("en", "de")))
    for part in ("train", "val", "test_2016_flickr")
)

keras.utils.set_random_seed(0)
english, german = (keras.layers.TextVectorization(n, standardize=None) for n in (6000, 8000))
english.adapt(train.sources)
german.adapt([f"<s> {text} </s>" for text in train.targets])
words = german.get_vocabulary()


def batches(pairs):
    """Sentences of like length share a batch, so that little of it is padding."""

    def with_ids(source, target):
        ids = german(tf.strings.join(["<s>", target, "</s>"], " "))
        return (english(source), ids[:-1]), ids[1:]

    rows = tf.data.Dataset.from_tensor_slices((pairs.sources, pairs.targets)).map(with_ids).cache()
    edges = [10, 12, 14, 16, 19, 23]
    return rows.shuffle(len(pairs.sources)).bucket_by_sequence_length(
        lambda inputs, labels: tf.size(labels), edges, [BATCH_SIZE] * (len(edges) + 1)
    )


model = Translator(english.vocabulary_size(), len(words), arguments.num_layers)
steps = arguments.epochs * (len(train.sources) // BATCH_SIZE + 4)
rate = keras.optimizers.schedules.CosineDecay(0.0, steps * 0.9, 0.0, "rate", 0.003, steps * 0.1)
optimizer = keras.optimizers.Adam(rate, beta_2=0.98)
model.compile(optimizer, kx.TokenCrossentropy(label_smoothing=0.1), metrics=[kx.TokenAccuracy()])
model.fit(
    batches(train),
    validation_data=batches(validation),
    epochs=arguments.epochs,
    shuffle=False,  # The dataset does it.
    verbose=2,
)

generator = kx.SequenceGenerator(
    model, words.index("<s>"), words.index("</s>"), search_options={"num_beams": 4}
)
found = generator.generate(english(test.sources))
translations = [" ".join(words[i] for i in ids) for ids in found]
bleu = sacrebleu.corpus_bleu(translations, [test.targets], tokenize="none", force=True)
print(f"{test.sources[0]}  ->  {translations[0]}\nBLEU {bleu.score:.2f}")

arguments.output.mkdir(exist_ok=True)
generator.export(arguments.output / "translator.onnx")
files = {"source.txt": english.get_vocabulary(), "target.txt": words, "test.de": translations}
for name, lines in files.items():
    (arguments.output / name).write_text("".join(f"{line}\n" for line in lines), "utf-8")
