"""What a family consists of, and the pieces that several use."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from keras_xformer.layers.feed_forward import Activation, approximate_gelu
from keras_xformer.pretrained.weights import Changed, Table, Tensors
from keras_xformer.tasks.spec import NetworkShape
from keras_xformer.text.tokenizer import CheckpointTokenizer

_ACTIVATIONS: dict[str, str | Activation] = {
    "gelu": "gelu",
    "gelu_fast": approximate_gelu,
    "gelu_new": approximate_gelu,
    "gelu_pytorch_tanh": approximate_gelu,
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}


class Config(dict[str, Any]):
    """A `config.json`, with the family's defaults."""

    def __missing__(self, key: str) -> NoReturn:
        raise ValueError(f"Its config.json has no {key!r}.")

    @property
    def architecture(self) -> str:
        return str((self.get("architectures") or [""])[0])

    def refuse(self, key: str) -> NoReturn:
        """Name a setting whose value we do not implement."""
        raise ValueError(
            f"Its config.json sets {key} to {self[key]!r:.100}, which is not supported."
        )

    def activation(self, key: str) -> str | Activation:
        """Ours, for the one that this setting names."""
        return _ACTIVATIONS.get(self[key]) or self.refuse(key)


# A built network, and where each of its weights comes from.
Plan = tuple[keras.Model, Table]


class Head(NamedTuple):
    """A head that a checkpoint may have: the task's arguments, and its rows of the table."""

    arguments: Mapping[str, Any]
    table: Table


@dataclasses.dataclass(frozen=True)
class Family:
    """A config translation and a weight table.

    Attributes:
        shape: That of its network, which decides the tasks that it can serve.
        plan: Builds the network.
        prefix: What tensors' names begin with in a model that has a head.
        tokenizer_class: What transformers assumes if the checkpoint names none.
        defaults: The values that transformers gives to settings that a config leaves out.
        fixed: Settings of which we implement one value.
        derived: A pattern for tensors that are no weights, but follow from the config.
        head_tensors: A pattern for the tensors of all heads. Unused ones are named.
        heads: Those that we read, by how transformers' name for the architecture ends.
        rate: The default peak rate of fine-tuning, times the width.
    """

    shape: NetworkShape
    plan: Callable[[Config, CheckpointTokenizer, Tensors], Plan]
    prefix: str
    tokenizer_class: str
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any]
    derived: str = ""
    head_tensors: str = ""
    heads: Mapping[str, Head] = dataclasses.field(default_factory=dict)
    rate: float = 0.0384


def layer_norm(epsilon: float) -> keras.Layer:
    """The usual norm."""
    return keras.layers.LayerNormalization(epsilon=epsilon, name="norm")


def tied_embedding(
    config: Config, tensors: Tensors, width: int, name: str, *copies: str
) -> tuple[keras.layers.ReversibleEmbedding, Table]:
    """The embedding in the module `name` or in its `copies`, and its rows of the table.

    It gives the logits too, unless the config unties it or `lm_head` holds other numbers.
    """
    names = [f"{module}.weight" for module in (name, *copies)]
    if config["tie_word_embeddings"]:
        names.append("lm_head.weight")
    tensors.unify(*names)
    tied = config["tie_word_embeddings"] and "lm_head.weight" not in tensors
    layer = keras.layers.ReversibleEmbedding(
        config["vocab_size"], width, tied, "zeros", name="embedding"
    )
    table: dict[str, Any] = {"embedding.embeddings": names[0]}
    if not tied:
        table["embedding.reverse_embeddings"] = Changed("lm_head.weight", np.transpose)
    return layer, table


def attention(ours: str, theirs: str, names: str, norm: str) -> dict[str, str | Changed]:
    """The rows for a block's attention. `names` are those of its query, key, value and output."""
    parts = zip(("query", "key", "value", "output"), names.split(), strict=True)
    return {f"{ours}_norm": norm, **{f"{ours}.{a}_dense": f"{theirs}.{b}" for a, b in parts}}


def feed_forward(intermediate: str, output: str, norm: str) -> dict[str, str | Changed]:
    """The rows for a block's feed-forward network."""
    return {
        "feed_forward.intermediate_dense": intermediate,
        "feed_forward.output_dense": output,
        "feed_forward_norm": norm,
    }
