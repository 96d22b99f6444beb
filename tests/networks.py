"""Networks as a user would write them: our blocks and a plain `call`."""

import keras

import keras_xformer as kx


class PlainNetwork(keras.Model):
    def __init__(self, vocabulary_size, **kwargs):
        super().__init__(**kwargs)
        self.vocabulary_size = vocabulary_size
        self.embedding = keras.layers.Embedding(vocabulary_size, 32, mask_zero=True)
        self.positions = kx.PositionalEncoding("learned", max_length=24, input_scale=32**0.5)
        self.encoder = kx.EncoderBlock(4, 48, dropout=0.05, activation="gelu")
        self.decoder = kx.DecoderBlock(4, 48, dropout=0.05, num_key_value_heads=2)
        self.head = keras.layers.Dense(vocabulary_size)

    def call(self, inputs):
        source, target = (self.positions(self.embedding(ids)) for ids in inputs)
        return self.head(self.decoder(target, self.encoder(source)))

    def get_config(self):
        return {"vocabulary_size": self.vocabulary_size}


class WithoutCache(keras.Model):
    """Hides a network's cached step."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, inputs):
        return self.inner(inputs)


class PlainEncoder(keras.Model):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.embedding = keras.layers.Embedding(vocabulary_size, 32, mask_zero=True)
        self.positions = kx.PositionalEncoding("learned", max_length=24, input_scale=32**0.5)
        self.block = kx.EncoderBlock(4, 48, dropout=0.0)

    def call(self, ids):
        return self.block(self.positions(self.embedding(ids)))


class PlainDecoder(keras.Model):
    def __init__(self, vocabulary_size):
        super().__init__()
        self.embedding = keras.layers.Embedding(vocabulary_size, 16, mask_zero=True)
        self.positions = kx.PositionalEncoding("learned", max_length=8)
        self.block = kx.DecoderBlock(2, 16, cross_attention=False)
        self.head = keras.layers.Dense(vocabulary_size)

    def call(self, ids):
        return self.head(self.block(self.positions(self.embedding(ids))))


class Lookup(keras.Model):
    """Each token's output is its row of a table."""

    def __init__(self, table):
        super().__init__()
        self.table = keras.layers.Embedding(*table.shape, weights=table)

    def call(self, ids):
        return self.table(ids)


class Speech(keras.Model):
    """From frames of sound to tokens."""

    def __init__(self, vocabulary_size, **kwargs):
        super().__init__(**kwargs)
        self.vocabulary_size = vocabulary_size
        self.front = keras.layers.Conv1D(8, 3, strides=2, padding="same")
        self.embedding = keras.layers.Embedding(vocabulary_size, 8, mask_zero=True)
        self.positions = kx.PositionalEncoding()
        self.encoder = kx.EncoderBlock(2, 6)
        self.decoder = kx.DecoderBlock(2, 6)
        self.head = keras.layers.Dense(vocabulary_size)

    def call(self, inputs):
        context = self.encoder(self.positions(self.front(inputs[0])))
        return self.head(self.decoder(self.positions(self.embedding(inputs[1])), context))

    def get_config(self):
        return {"vocabulary_size": self.vocabulary_size}


def functional_network(size, source_length=None, target_length=None, activation=None):
    inputs = [keras.Input((length,)) for length in (source_length, target_length)]
    embedding, positions = keras.layers.Embedding(size, 8, mask_zero=True), kx.PositionalEncoding()
    source, target = (positions(embedding(ids)) for ids in inputs)
    x = kx.DecoderBlock(2, 6)(target, kx.EncoderBlock(2, 6)(source))
    return keras.Model(inputs, keras.layers.Dense(size, activation)(x))


class OwnPositions(keras.Model):
    """With a table of 5 positions, as Keras's tutorials add them in several ways."""

    def __init__(self, vocabulary_size, how="lookup", activation=None):
        super().__init__()
        self.how = how
        self.embedding = keras.layers.Embedding(vocabulary_size, 8, mask_zero=True)
        self.positions = keras.layers.Embedding(5, 8)
        self.positions.build(None)
        self.decoder = kx.DecoderBlock(2, 6)
        self.head = keras.layers.Dense(vocabulary_size, activation)

    def embed(self, ids):
        if self.how == "lookup":
            return self.embedding(ids) + self.positions(keras.ops.arange(keras.ops.shape(ids)[1]))
        length = ids.shape[1] if self.how == "slice" else 5
        return self.embedding(ids) + self.positions.embeddings[:length]

    def call(self, inputs):
        source, target = inputs
        mask = keras.ops.not_equal(source, 0)
        return self.head(self.decoder(self.embed(target), self.embed(source), context_mask=mask))
