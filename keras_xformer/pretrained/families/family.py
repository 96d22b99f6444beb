"""What a family consists of, and the pieces that several use."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, NoReturn

import keras
import numpy as np

from keras_xformer.layers.feed_forward import Activation, approximate_gelu
from keras_xformer.layers.relative_positions import RotaryPositions
from keras_xformer.networks.shapes import Network
from keras_xformer.pretrained.kinds import check_kind
from keras_xformer.pretrained.weight_tables import Changed, Table
from keras_xformer.tasks.specs.base import InputKind, NetworkShape

LM_HEAD = "lm_head.weight"
FULL, SLIDING = "full_attention", "sliding_attention"  # transformers' types of layer.
_ROPE_NUMBERS = {
    *("rope_theta", "factor", "low_freq_factor", "high_freq_factor"),
    "original_max_position_embeddings",
}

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

    def head_activation(self, key: str) -> str:
        """The same for a head, which stores its activation by name."""
        found = self.activation(key)
        return found if isinstance(found, str) else "approximate_gelu"


class Plan(NamedTuple):
    """What a config calls for. It is made before any weight is downloaded.

    Attributes:
        width: That of the embedding.
        network: Makes the network around its embedding.
        table: Where each weight comes from, apart from the embedding's.
        max_length: The most tokens that an encoder reads.
    """

    width: int
    network: functools.partial[Network]
    table: Table
    max_length: int | None = None


class Head(NamedTuple):
    """A head that transformers has for a family.

    Attributes:
        arguments: Those that give a task this head.
        table: Its rows.
        copies: For a tensor's name, the others that tied copies of it are saved under.
        is_default: Whether a new head is of this kind without being asked to be.
    """

    arguments: Mapping[str, Any]
    table: Table
    copies: Mapping[str, Sequence[str]] = MappingProxyType({})
    is_default: bool = True


class FrontEnd(NamedTuple):
    """What takes the place of a tokenizer and of the tokens' embedding.

    Attributes:
        embedding: Makes the layer. The plan's table has its weights.
        arguments: Those that tell the task how to prepare its inputs.
        preprocessor: The `preprocessor_config.json` that says the same.
    """

    embedding: Callable[[], keras.Layer]
    arguments: Mapping[str, Any]
    preprocessor: Mapping[str, Any]


@dataclasses.dataclass(frozen=True)
class Family:
    """A config translation and a weight table.

    Attributes:
        shape: That of its network, which decides the tasks that it can serve.
        plan: Reads the config.
        name: What the names of its classes in transformers begin with.
        architecture: How the name ends of the class that has none of the `heads`.
        prefix: What tensors' names begin with in a model that has a head.
        embeddings: The module of the embedding, and then those that may hold copies of it.
        tokenizer_class: What transformers assumes if the checkpoint names none.
        defaults: The values that transformers gives to settings that a config leaves out.
        fixed: Settings of which we implement one value.
        depths: By the setting that counts each stack's blocks, the module that lists them.
        sizes: Some tensors, in which every size of the network shows. Each axis is a setting, or a
            sum or product of settings. `{i}` counts blocks.
        divisors: For a setting, the one that it must divide.
        implied: How settings follow from the others, if the config leaves them out.
        derived: A pattern for tensors that are no weights, but follow from the config.
        output_bias: The tensor that is added to the logits, if the checkpoint has it.
        head_tensors: A pattern for the tensors of all heads. Unused ones are named.
        heads: Those that we read, by how transformers' name for the architecture ends.
        as_encoder: The family again, for the heads that it has although it is no encoder.
        rate: The default peak rate of fine-tuning, times the width.
        reads: What its network is given.
        front_end: If it has no tokenizer and no `embeddings`: reads the config and the preprocessor
            config. It takes what it needs out of the caller's arguments.
        modules: transformers' names for modules, where its files have others. Adapters use these.
        own_generation_settings: Those of a generation config that its task's `TaskHead` reads.
    """

    shape: NetworkShape
    plan: Callable[[Config, Any], Plan]  # With the tokenizer, if it has one.
    name: str
    architecture: str
    prefix: str
    embeddings: Sequence[str]
    tokenizer_class: str
    defaults: Mapping[str, Any]
    fixed: Mapping[str, Any]
    depths: Mapping[str, str]
    sizes: Mapping[str, tuple[str, ...]]
    divisors: Mapping[str, str]
    implied: Mapping[str, Callable[[Config], int]] = dataclasses.field(default_factory=dict)
    derived: str = ""
    output_bias: str = ""
    head_tensors: str = ""
    heads: Callable[[Config], Mapping[str, Head]] = lambda config: {}
    as_encoder: "Family | None" = None
    rate: float = 0.0384
    reads: InputKind = "text"
    front_end: Callable[[Config, dict[str, Any], dict[str, Any]], FrontEnd] | None = None
    modules: Mapping[str, str] = dataclasses.field(default_factory=dict)
    own_generation_settings: Sequence[str] = ()

    @property
    def embedding_tensor(self) -> str:
        """The name of the tokens' table, which is empty if it has none."""
        return f"{self.embeddings[0]}.weight" if self.embeddings else ""

    def module_name(self, name: str) -> str:
        """A name in a checkpoint's files, as it is in transformers' model."""
        return _renamed(name, self.modules)

    def stored_name(self, name: str) -> str:
        """The way back, which leaves a name from the files as it is."""
        return _renamed(name, {module: stored for stored, module in self.modules.items()})

    def table(self, plan: Plan, network: Network) -> Table:
        """All rows for a task's `network`."""
        tokens = {"embedding.embeddings": self.embedding_tensor} if self.embeddings else {}
        rows = {**tokens, **plan.table}
        if not getattr(network.embedding, "tie_weights", True):
            rows["embedding.reverse_embeddings"] = LM_HEAD
        if getattr(network, "use_output_bias", False):
            rows["output_bias"] = Changed(self.output_bias, in_row=True)
        return {f"network.{path}": source for path, source in rows.items()}


def _renamed(name: str, names: Mapping[str, str]) -> str:
    """With the first of these beginnings that fits replaced. `{i}` stands for a number."""
    for old, new in names.items():
        if found := re.match(re.escape(old).replace(r"\{i\}", r"(\d+)") + r"(?=\.|$)", name):
            return new.format(i=found[1]) + name[found.end() :]
    return name


def layer_norm(epsilon: float, center: bool = True) -> keras.Layer:
    """The usual norm."""
    return keras.layers.LayerNormalization(epsilon=epsilon, center=center, name="norm")


def sliding_layers(config: Config, count: int, is_sliding: Callable[[int], Any]) -> list[bool]:
    """Whether each layer has a sliding window. `is_sliding` decides if the config has no list."""
    if (kinds := config.get("layer_types")) is None:
        return [bool(is_sliding(index)) for index in range(count)]
    if len(kinds) != count or not {*kinds} <= {FULL, SLIDING}:
        config.refuse("layer_types")
    return [kind == SLIDING for kind in kinds]


def rotary(config: Config, head_dim: int, base: float, layer_type: str = "") -> RotaryPositions:
    """The positions of all layers, or of those of one type. `base` is the older setting for it."""
    key = "rope_scaling" if config.get("rope_scaling") else "rope_parameters"
    rope: dict[str, Any] = config.get(key) or {}
    if rope.keys() & {FULL, SLIDING}:
        rope = rope.get(layer_type) or {} if layer_type else config.refuse(key)
    for name in rope.keys() & _ROPE_NUMBERS:
        check_kind("config.json", name, rope[name], "number")
    rope = Config(rope)
    base = rope.get("rope_theta", base)
    kind = rope.get("rope_type", rope.get("type")) or "default"
    if rope.get("partial_rotary_factor", 1) != 1 or kind not in ("default", "linear", "llama3"):
        config.refuse(key)
    if kind == "default":
        return RotaryPositions(base)
    kept = np.zeros(head_dim // 2)  # How much of each pair's own rate is kept.
    if kind == "llama3":  # By how many turns the pair made in the original context.
        rates = base ** (-np.arange(0, head_dim, 2) / head_dim)
        turns = rope["original_max_position_embeddings"] * rates / (2 * np.pi)
        kept = np.interp(turns, (rope["low_freq_factor"], rope["high_freq_factor"]), (0, 1))
    return RotaryPositions(base, slowdown=(1 / (kept + (1 - kept) / rope["factor"])).tolist())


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
