"""Layers that are given other layers as arguments."""

from typing import Any, ClassVar, Self

import keras

from keras_xformer.backend import Shape

_PROBE = keras.initializers.Zeros()


class WithParts:
    """Restores the arguments named in `parts`, which `stored` put in a config."""

    parts: ClassVar[tuple[str, ...]] = ()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        restored = {
            name: keras.saving.deserialize_keras_object(config[name], custom_objects)
            for name in cls.parts
            if config.get(name) is not None
        }
        return cls(**{**config, **restored})


def stored(**parts: keras.Layer | None) -> dict[str, Any]:
    """The entries of a config for the parts that were given."""
    return {name: serialized(part) for name, part in parts.items() if part is not None}


def serialized(part: keras.Layer) -> dict[str, Any]:
    """A part's config, marked so that a file's loader makes a shared part only once.

    Keras loses its own mark when the part has different owners.
    """
    config: dict[str, Any] = keras.saving.serialize_keras_object(part)
    # Only while a file is being saved does Keras mark what it sees twice.
    probes = [keras.saving.serialize_keras_object(_PROBE) for _ in range(2)]
    return config | {"shared_object_id": id(part)} if "shared_object_id" in probes[1] else config


def check_parts(kind: type = keras.Layer, **parts: object) -> None:
    """Each part that is given must be of this kind."""
    for name, part in parts.items():
        if part is not None and not isinstance(part, kind):
            raise TypeError(f"`{name}` must be an instance of {kind.__name__}, not {part!r:.60}.")


def build_once(part: keras.Layer | None, *shapes: Shape | None) -> None:
    """A part may be shared, or built already because it was loaded."""
    if part is not None and not part.built:
        part.build(*shapes)
