"""The classes of the own networks in these folders. Their attributes are part of the files."""

import keras

import keras_xformer as kx


class OwnTranslator(keras.Model):
    def __init__(self, vocabulary_size, **kwargs):
        super().__init__(**kwargs)
        self.vocabulary_size = vocabulary_size
        self.embedding = keras.layers.Embedding(vocabulary_size, 16, mask_zero=True)
        self.positions = kx.PositionalEncoding()
        self.encoder = kx.EncoderBlock(2, 16, dropout=0.0)
        self.decoder = kx.DecoderBlock(2, 16, dropout=0.0)
        self.head = keras.layers.Dense(vocabulary_size)

    def call(self, inputs):
        source, target = (self.positions(self.embedding(ids)) for ids in inputs)
        return self.head(self.decoder(target, self.encoder(source)))

    def get_config(self):
        return {"vocabulary_size": self.vocabulary_size}


class UnmaskedTranslator(OwnTranslator):
    """The multiplication drops Keras's mask, so the blocks attend to padding."""

    def call(self, inputs):
        source, target = (self.positions(self.embedding(ids) * 8) for ids in inputs)
        return self.head(self.decoder(target, self.encoder(source)))


class UnmaskedEncoder(keras.Model):
    """It drops its mask likewise."""

    def __init__(self, vocabulary_size, **kwargs):
        super().__init__(**kwargs)
        self.vocabulary_size = vocabulary_size
        self.embedding = keras.layers.Embedding(vocabulary_size, 16, mask_zero=True)
        self.positions = kx.PositionalEncoding()
        self.block = kx.EncoderBlock(2, 16, dropout=0.0)

    def call(self, ids):
        return self.block(self.positions(self.embedding(ids) * 8))

    def get_config(self):
        return {"vocabulary_size": self.vocabulary_size}


CUSTOM_OBJECTS = {x.__name__: x for x in (OwnTranslator, UnmaskedTranslator, UnmaskedEncoder)}
