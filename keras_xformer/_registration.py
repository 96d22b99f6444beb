"""Makes our classes known to `keras.saving.load_model`, whichever package is imported first."""

import importlib
import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

# Our packages that import Keras, directly or not.
_KERAS_USERS = (
    *("attention", "backend", "decoding", "exporting", "layers", "models", "networks", "training"),
    *(
        f"pretrained.{x}"
        for x in "adapters assembly encoders families saving vocabularies weights".split()
    ),
)


def register_with_keras() -> None:
    """Register now if Keras is loaded, and otherwise straight after it is."""
    if sys.modules.get("keras"):
        _register()
    else:
        sys.meta_path.insert(0, _AfterKeras())


def _register() -> None:
    """Importing a module registers its classes. The tasks import all but these last ones."""
    models = importlib.import_module("keras_xformer.models")
    for spec in importlib.import_module("keras_xformer.tasks").TASKS.values():
        models.model_class(spec)
    for name in ("models.sequence_generator", "layers.layer_scale"):
        importlib.import_module(f"keras_xformer.{name}")


class _AfterKeras(importlib.abc.MetaPathFinder):
    """Registers our classes when Keras has been imported.

    If it is one of our packages that brings Keras in, that package is half loaded at the time and
    cannot be imported from. So the outermost import of any of them is the one waited for.
    """

    _NAMES = frozenset({"keras", *(f"keras_xformer.{name}" for name in _KERAS_USERS)})

    def __init__(self) -> None:
        self._searching = False

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._NAMES or self._searching:
            return None
        self._searching = True  # The search below asks every finder, this one included.
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_then_register(module: ModuleType) -> None:
            outermost = self in sys.meta_path
            if outermost:
                sys.meta_path.remove(self)
            execute(module)
            if outermost:
                _register()

        spec.loader.exec_module = execute_then_register  # type: ignore[method-assign]
        return spec
