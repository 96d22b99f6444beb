"""Whisper: a pre-norm encoder-decoder whose encoder reads 30 seconds of sound."""

import functools
from typing import Any

from keras_xformer.inputs.tokenizer import CheckpointTokenizer
from keras_xformer.layers.audio import FRAMES_PER_SECOND, FrameConvolution, LogMelSpectrogram
from keras_xformer.layers.blocks import DecoderBlock, EncoderBlock
from keras_xformer.layers.positional_encoding import PositionalEncoding
from keras_xformer.networks.shapes import StackInput
from keras_xformer.networks.speech import AssembledSpeechEncoderDecoder
from keras_xformer.networks.stacks import Decoder, Encoder
from keras_xformer.pretrained.families.family import Config, Family, Plan, attention, feed_forward
from keras_xformer.pretrained.weight_tables import inert, within

SAMPLE_RATE = 16000
_STRIDES = (1, 2)
_SAMPLES_PER_POSITION = SAMPLE_RATE // FRAMES_PER_SECOND * _STRIDES[-1]

_ATTENTIONS = {"self_attention": "self_attn", "context_attention": "encoder_attn"}


def _block_rows(stack: str, attentions: list[str], width: int) -> dict[str, Any]:
    """Its keys have no bias. One would add the same to all of a query's scores, so ours is idle."""
    rows, ours = feed_forward("fc1", "fc2", "final_layer_norm"), f"{stack}.blocks.{{i}}"
    for name in attentions:
        theirs = _ATTENTIONS[name]
        rows |= attention(name, theirs, "q_proj k_proj v_proj out_proj", f"{theirs}_layer_norm")
        rows[f"{name}.key_dense.base_kernel"] = f"{rows.pop(f'{name}.key_dense')}.weight"
    biases = {f"{ours}.{name}.key_dense.bias": inert(width) for name in attentions}
    return within(ours, f"{stack}.layers.{{i}}", rows) | biases


def _plan(config: Config, tokenizer: CheckpointTokenizer) -> Plan:
    width, frames = config["d_model"], config["max_source_positions"]
    table = {
        **{f"convolutions.{i}": f"encoder.conv{i + 1}" for i in range(len(_STRIDES))},
        "source_entry.positions": "encoder.embed_positions",
        "target_entry.positions": "decoder.embed_positions",
        **_block_rows("encoder", ["self_attention"], width),
        **_block_rows("decoder", [*_ATTENTIONS], width),
        **{f"{stack}.output_norm": f"{stack}.layer_norm" for stack in ("encoder", "decoder")},
    }

    def entry(length: int, trainable: bool) -> StackInput:
        positions = PositionalEncoding("learned", max_length=length, trainable=trainable)
        return StackInput(positions, dropout=config["dropout"])

    def blocks(block: type, side: str) -> list[Any]:
        return [
            block(
                config[f"{side}_attention_heads"],
                config[f"{side}_ffn_dim"],
                dropout=config["dropout"],
                activation=config.activation("activation_function"),
                normalize_first=True,
                attention_dropout=config["attention_dropout"],
            )
            for _ in range(config[f"{side}_layers"])
        ]

    network = functools.partial(
        AssembledSpeechEncoderDecoder,
        source_entry=entry(frames, trainable=False),  # They are sinusoids.
        encoder=Encoder(blocks(EncoderBlock, "encoder")),
        target_entry=entry(config["max_target_positions"], trainable=True),
        decoder=Decoder(blocks(DecoderBlock, "decoder")),
        spectrogram=LogMelSpectrogram(
            config["num_mel_bins"],
            SAMPLE_RATE,
            dynamic_range=80.0,
            normalize=False,
            num_samples=frames * _SAMPLES_PER_POSITION,
        ),
        convolutions=[FrameConvolution(width, stride) for stride in _STRIDES],
    )
    return Plan(width, network, table)


WHISPER = Family(
    shape="encoder-decoder",
    reads="audio",
    plan=_plan,
    name="Whisper",
    architecture="ForConditionalGeneration",
    prefix="model",
    embeddings=["decoder.embed_tokens", "proj_out"],
    tokenizer_class="Whisper",
    defaults={
        "activation_function": "gelu",
        "dropout": 0.0,
        "attention_dropout": 0.0,
        "num_mel_bins": 80,
        "max_source_positions": 1500,
        "max_target_positions": 448,
        "tie_word_embeddings": True,
    },
    fixed={"is_encoder_decoder": True, "scale_embedding": False, "tie_word_embeddings": True},
    depths={"encoder_layers": "encoder.layers", "decoder_layers": "decoder.layers"},
    sizes={
        "decoder.embed_tokens.weight": ("vocab_size", "d_model"),
        "encoder.conv1.weight": ("d_model", "num_mel_bins", "3"),
        "encoder.embed_positions.weight": ("max_source_positions", "d_model"),
        "decoder.embed_positions.weight": ("max_target_positions", "d_model"),
        "encoder.layers.{i}.fc1.weight": ("encoder_ffn_dim", "d_model"),
        "decoder.layers.{i}.fc1.weight": ("decoder_ffn_dim", "d_model"),
    },
    divisors={"encoder_attention_heads": "d_model", "decoder_attention_heads": "d_model"},
    # `whisper_settings.py` reads them.
    own_generation_settings="""
        alignment_heads begin_suppress_tokens forced_decoder_ids is_multilingual lang_to_id language
        max_initial_timestamp_index max_length no_timestamps_token_id prev_sot_token_id task
        task_to_id
    """.split(),
    rate=0.0128,
)
