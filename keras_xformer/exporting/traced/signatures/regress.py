"""A SavedModel's signatures for regression."""

from keras_xformer.exporting.traced.signatures.text_or_pair import TextOrPairSignatures


class Signatures(TextOrPairSignatures):
    """They return the model's values as they are."""
