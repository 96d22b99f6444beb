"""A decoder of our stock layers, written straight as ONNX operators.

The search is traced like any other code, around stand-ins for the network. `splicing.py` then puts
these operators in their place. They compute what `Decoder.step` does, which every export checks,
but with merged products, and with a cache whose long part a step only reads.
"""

from keras_xformer.exporting.onnx_decoder.splicing import SplicedDecoder

__all__ = ["SplicedDecoder"]
