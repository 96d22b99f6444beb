"""Attention as one HTML page that needs no other file and no network."""

import base64
import json
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

import numpy as np

from keras_xformer.attention.maps import AttentionMap


def write_page(maps: Mapping[str, AttentionMap], text: str, path: Path) -> None:
    """Write the page. Weights are stored as one byte each."""
    kinds = {
        kind: {
            "queries": found.queries,
            "keys": found.keys,
            "layers": [
                [
                    base64.b64encode(np.rint(head * 255).astype(np.uint8).tobytes()).decode()
                    for head in layer
                ]
                for layer in found.layers
            ],
        }
        for kind, found in maps.items()
    }
    # With no "<" left in it, the data cannot end its script element.
    data = json.dumps({"text": text, "kinds": kinds}).replace("<", "\\u003c")
    template = resources.files(__package__).joinpath("page.html").read_text(encoding="utf-8")
    path.write_text(template.replace("@DATA@", data), encoding="utf-8")
