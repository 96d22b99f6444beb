"""What the tasks that write text share: they predict each next token, and they search."""

from collections.abc import Mapping
from typing import Any, ClassVar, Unpack

from keras_xformer.backend import Tensor
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.models.presets import TaskArguments
from keras_xformer.models.task import Task
from keras_xformer.tasks.searching import SearchMethods
from keras_xformer.training.keras_losses_and_metrics import OutputKind
from keras_xformer.training.losses import (
    Perplexity,
    TokenAccuracy,
    TokenCrossentropy,
    TokenMetric,
    token_weights,
)


class SearchTask(Task, SearchMethods):
    """A task whose network gives logits over the vocabulary, and whose labels are token ids."""

    _model_settings: ClassVar[tuple[str, ...]] = ("search_rules",)
    _network_call = "network(ids)"  # As messages show it.

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        search_options: Mapping[str, float] | None = None,
        search_rules: Mapping[str, Any] | None = None,
        **arguments: Unpack[TaskArguments],
    ) -> None:
        super().__init__(tokenizer, preset, **arguments)
        self.search_options = SearchOptions().updated(**(search_options or {})).as_defaults()
        self.search_rules = dict(search_rules or {})
        self._rules()
        self.build()

    def _rules(self) -> SearchRules:
        """The tokenizer's special ids, with `search_rules`."""
        tokenizer = self.tokenizer
        rules = SearchRules(tokenizer.end_ids, tokenizer.filler_id)
        if tokenizer.is_pretrained:
            rules = rules._replace(banned_ids=())  # As in transformers.
        return rules._replace(**self.search_rules)

    def _with_own_pad_id(self, measure: Any) -> Any:
        pad_id = self.tokenizer.pad_id
        if isinstance(measure, TokenCrossentropy | TokenMetric) and measure.pad_id != pad_id:
            return type(measure).from_config(measure.get_config() | {"pad_id": pad_id})
        return measure

    def _export_options(self) -> dict[str, float]:
        options = dict(self.default_options()._asdict())
        del options["speculate"]  # Only a host acts on it.
        if not self.tokenizer.languages:
            del options["target_language_id"]
        if not self._rules().timestamps:
            del options["timestamps"]
        return options

    def _check_outputs(self, shape: tuple[int, ...]) -> None:
        call, size = self._network_call, len(self.tokenizer)
        if shape != (1, 2, size):
            raise ValueError(
                f"`{call}` must return logits of shape (batch, length, len(tokenizer)), here "
                f"(1, 2, {size}), but gave {shape}."
            )

    def _default_metrics(self) -> list[Any]:
        return [TokenAccuracy(), Perplexity()]

    def _output_kind(self) -> OutputKind:
        return "classes"

    def _check_arrays(self, x: Any, y: Any = None) -> None:
        super()._check_arrays((x, y))

    def _token_weights(self, y: Tensor, sample_weight: Tensor | None) -> Tensor | None:
        return token_weights(y, self.tokenizer.pad_id, sample_weight)
