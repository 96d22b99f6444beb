"""The speech recognition task."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_xformer.backend import Tensor, register
from keras_xformer.backend.private import layers_of
from keras_xformer.data.batching import bucket
from keras_xformer.decoding.control_tokens import ControlTokens
from keras_xformer.decoding.probing import Probe, trial_targets
from keras_xformer.decoding.rules import SearchRules
from keras_xformer.decoding.searches import ExternalNetwork, transduce
from keras_xformer.generation.options import SearchOptions
from keras_xformer.inputs.coverage import counting_unspelled
from keras_xformer.inputs.texts import in_aligned_runs
from keras_xformer.inputs.tokenizer import Tokenizer
from keras_xformer.layers.audio import LogMelSpectrogram
from keras_xformer.layers.base import check_sizes
from keras_xformer.lazy_numpy import Floats
from keras_xformer.models.search_task import SearchTask
from keras_xformer.models.transcripts import TranscriptEncoder
from keras_xformer.networks.speech import SpeechEncoderDecoder
from keras_xformer.tasks.methods import Arrays
from keras_xformer.tasks.transcribe import TIMESTAMP_SECONDS, TranscriptionMethods
from keras_xformer.training.losses import TokenCrossentropy
from keras_xformer.training.recordings import RecordingBatches

_USUAL_RATE, _USUAL_WINDOW, _LONGEST_WINDOW = 16000, 30.0, 120.0
_MOST_REQUEST_SECONDS = 3600  # In one call of an export, with the padding.

# In batching, so many seconds count as a token. Where each recording is filled up to the window,
# its length costs nothing, and 64 tokens cover that window.
_BLOCK_SECONDS, _BLOCKS_IN_FILLED_WINDOW = 0.05, 64


@register
class Transcriber(SearchTask, TranscriptionMethods):
    """Learns to write down speech.

    Called on `[samples, target_ids]`, it gives logits. The samples are mono floats, of shape
    `(batch, length)`, and zeros pad them.

    Args:
        tokenizer: For the transcripts.
        preset: `"tiny"` (the default), or the sizes of the paper's `"base"` or `"big"`.
        sample_rate: That of the network, to which every recording is resampled. By default 16,000,
            or that of your network's `LogMelSpectrogram`.
        window_seconds: The most sound that the network reads at once. By default 30.
        language: For Whisper, the code of the language that it hears and learns, such as `"de"`.
            By default it is detected.
        search_options: Defaults for `transcribe` and for exports, such as `{"num_beams": 4}`.
        search_rules: Fields of `SearchRules`, as a checkpoint sets them.
        control_tokens: Fields of `ControlTokens`, as Whisper sets them.
        clip_seconds: What `fit` has seen: the length of its usual recording, and of its longest.
        **arguments: See `TaskArguments`. A `network` maps `[samples, target_ids]` to logits of
            shape `(batch, target_length, len(tokenizer))`. `max_length` is the most tokens in a
            window's transcript, and is 1,024 by default.
    """

    _batch_sizes = (32, 8)
    _model_settings = ("search_rules", "control_tokens")
    _network_call = "network([samples, target_ids])"
    _tiny = {"num_layers": 3}  # noqa: RUF012

    def __init__(
        self,
        tokenizer: Tokenizer,
        preset: str | None = None,
        *,
        sample_rate: int | None = None,
        window_seconds: float | None = None,
        language: str | None = None,
        control_tokens: Mapping[str, Any] | None = None,
        clip_seconds: Sequence[float] | None = None,
        **arguments: Any,
    ) -> None:
        sample_rate, window_seconds = _sound(arguments.get("network"), sample_rate, window_seconds)
        self.__dict__.update(  # The network is made and tried with them.
            sample_rate=sample_rate,
            window_seconds=window_seconds,
            control_tokens=dict(control_tokens) if control_tokens else None,
            clip_seconds=clip_seconds and list(clip_seconds),
        )
        super().__init__(tokenizer, preset, **arguments)
        self.autocast = False  # In half precision, samples would gain noise.
        _sound(
            self.network, sample_rate, window_seconds
        )  # Some layers exist only once it is built.
        self.language = language and self._language_code(language)

    @property
    def _control(self) -> ControlTokens | None:
        return ControlTokens(**self.control_tokens) if self.control_tokens else None

    @property
    def languages(self) -> Mapping[str, int]:  # type: ignore[override]
        """For each code that `language` may be, the id of its token."""
        return self._control.languages if self._control else {}

    @property
    def first_timestamp_id(self) -> int | None:  # type: ignore[override]
        """That of the token for time 0, if the model has such tokens."""
        return self._control.first_timestamp_id if self._control else None

    def _new_network(self, **settings: Any) -> keras.Model:
        return SpeechEncoderDecoder(len(self.tokenizer), sample_rate=self.sample_rate, **settings)

    def _first_inputs(self) -> list[Tensor]:
        return [ops.convert_to_tensor(self.processor.samples((10,))), ops.ones((1, 2), "int32")]

    def _token_ids(self, inputs: Any) -> list[Tensor]:
        return [inputs[1]]

    def _new_probe(self) -> Probe:
        targets = trial_targets(len(self.tokenizer), self._rules(), self.tokenizer.start_id)
        samples = self.processor.samples((7, 4, 2))
        samples[1, int(0.37 * self.sample_rate) :] = 0  # An odd number of frames.
        return Probe(self.network, samples, 0, targets, self.max_length)

    def _encoder_parts(self) -> list[keras.Layer]:
        if not hasattr(self.network, "encoder"):
            return []
        named = [getattr(self.network, x, None) for x in ("source_entry", "encoder")]
        return [*getattr(self.network, "convolutions", ()), *filter(None, named)]

    def _default_loss(self) -> keras.Loss:
        # Smoothing would unsettle the probabilities by which Whisper places its timestamps.
        return TokenCrossentropy(label_smoothing=0.0 if self._control else 0.1)

    @counting_unspelled()
    def dataset(
        self,
        recordings: Iterable[Any],
        texts: Iterable[str],
        batch_size: int | None = None,
        *,
        batch_tokens: int | None = None,
        sample_rate: int | None = None,
        languages: Iterable[str] | None = None,
        seed: int | None = None,
    ) -> RecordingBatches:
        """Batches of `((samples, target_ids), labels, weights)` for `fit` and `evaluate`.

        Each recording is decoded once, into a temporary file that takes 230 MB for an hour. One
        that is longer than the window is refused. One that holds no sound at all is left out, and
        counted in the result's `num_dropped`. A blank text teaches the model to write nothing.

        Args:
            recordings: Each is a path, a file's bytes, an array, or a pair `(array, rate)`.
            texts: What is said in each.
            batch_size: Recordings in a batch: 32, or 8 from a checkpoint. From scratch, those of
                over 3.2 seconds come in smaller batches.
            batch_tokens: In place of `batch_size`. A second of sound counts as 20 tokens, and a
                window of Whisper's as up to 64.
            sample_rate: That of arrays which come without one.
            languages: For Whisper, the code of each recording's language. By default all have the
                model's `language`, and without that the model detects each.
            seed: For the shuffling. By default it follows `keras.utils.set_random_seed`.
        """
        size, most = self._batch_size(batch_size, batch_tokens), self.processor.most_samples
        block = round(_BLOCK_SECONDS * self.sample_rate)
        if self._fills_window:
            block = -(-most // _BLOCKS_IN_FILLED_WINDOW)
        encoder = TranscriptEncoder(self, sample_rate, block, TIMESTAMP_SECONDS)
        more = {} if languages is None else {"languages": languages}
        examples = in_aligned_runs(encoder.examples, recordings=recordings, texts=texts, **more)
        batches = encoder.batches(examples, size, seed)
        batches.facts["lengths"] = encoder.lengths
        return batches

    @property
    def _fills_window(self) -> bool:
        return any(layer.num_samples for layer in _spectrograms(self.network))

    def _check_arrays(self, x: Any, y: Any = None) -> None:
        if isinstance(x, np.ndarray):
            raise ValueError(
                "An array does not say how many samples make a second. Give a pair `(row, rate)` "
                "for each recording, or `model.dataset(array, texts, sample_rate=rate)`."
            )
        if isinstance(x, list | tuple) and isinstance(x[-1], np.ndarray):
            self._check_vocabulary(x[-1])

    def _learn_from(self, x: Any, y: Any) -> None:
        if lengths := getattr(x, "facts", {}).get("lengths"):
            self._note_clips(lengths)

    def _rules(self) -> SearchRules:
        rules, control = super()._rules(), self._control
        return control.added_to(rules, self._start_id) if control else rules

    @property
    def _start_id(self) -> int:
        assert self.tokenizer.start_id is not None
        return self.tokenizer.start_id

    def _export_options(self) -> dict[str, float]:
        options = super()._export_options()
        del options["score_input"]
        if self.languages:
            options["target_language_id"] = self.languages.get(self._language_code() or "", 0)
        return options

    def _request_checks(self, batch: Tensor) -> dict[str, Tensor]:
        rows, length = (ops.cast(size, "int64") for size in ops.shape(batch))
        most, in_all = self.processor.most_samples, _MOST_REQUEST_SECONDS * self.sample_rate
        return {
            f"A row is longer than the {most} samples that the model takes": length <= most,
            "The samples have no rows or no length": rows * length > 0,
            f"A request may hold {_MOST_REQUEST_SECONDS} seconds with its padding": (
                rows * (most if self._fills_window else length) <= in_all
            ),
        }

    def _in_few_shapes(self, batch: Floats) -> Floats:
        most, tenth = self.processor.most_samples, self.sample_rate // 10
        length = most if self._fills_window else bucket(-(-batch.shape[1] // tenth)) * tenth
        more = max(min(length, most) - batch.shape[1], 0)
        return np.pad(super()._in_few_shapes(batch), ((0, 0), (0, more)))

    def _run(
        self, batch: Floats, options: SearchOptions | None = None, cache: Any = None
    ) -> Arrays:
        self._probed().refuse_faults()
        return self._run_together(batch, options, cache)

    def infer(
        self, samples: Tensor, options: SearchOptions, external: ExternalNetwork | None = None
    ) -> dict[str, Tensor]:
        start, asked, prompt = self._start_id, options.target_language_id, []
        if control := self._control:
            prompt = control.prompt(ops.where(asked > 0, asked, start))
        network, rules, limit = self._decoder(), self._rules(), self.max_length
        found = transduce(network, start, rules, samples, options, limit, 0, prompt, external)
        return {"sequences": found.sequences, "scores": found.scores}


def _spectrograms(network: Any) -> list[LogMelSpectrogram]:
    layers = layers_of(network) if isinstance(network, keras.Layer) else []
    return [layer for layer in layers if isinstance(layer, LogMelSpectrogram)]


def _sound(network: Any, rate: int | None, window: float | None) -> tuple[int, float]:
    """The sample rate and the window in seconds. Those that are given must suit the network."""
    check_sizes(sample_rate=rate)
    longest = _LONGEST_WINDOW
    for layer in _spectrograms(network):
        if layer.sample_rate != (rate := rate or layer.sample_rate):
            raise ValueError(
                f"`sample_rate` is {rate:,}, but the network's spectrogram is for "
                f"{layer.sample_rate:,}."
            )
        if layer.num_samples:
            longest = min(longest, layer.num_samples / layer.sample_rate)
            window = longest if window is None else window
    window = _USUAL_WINDOW if window is None else window
    if not (isinstance(window, int | float) and 1 <= window <= longest):
        raise ValueError(f"`window_seconds` must be from 1 to {longest:g}, but is {window!r}.")
    return int(rate or _USUAL_RATE), float(window)
