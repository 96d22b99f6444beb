import typing

from .attention.maps import AttentionMap as AttentionMap
from .attention.maps import attention_maps as attention_maps
from .attention.saving import save_attention as save_attention
from .backend.devices import distributed as distributed
from .data.conversations import read_conversations as read_conversations
from .data.entities import read_entities as read_entities
from .data.images import read_images as read_images
from .data.labelled import read_classes as read_classes
from .data.lines import TextFile as TextFile
from .data.lines import read_lines as read_lines
from .data.lines import read_text as read_text
from .data.pairs import read_pairs as read_pairs
from .data.pairs import read_parallel as read_parallel
from .data.pairs import stream_pairs as stream_pairs
from .data.pairs import stream_parallel as stream_parallel
from .data.questions import read_questions as read_questions
from .data.recordings import read_recordings as read_recordings
from .data.scored import read_scored_pairs as read_scored_pairs
from .data.triplets import read_triplets as read_triplets
from .exporting import export as export
from .generation.replies import Reply as Reply
from .generation.replies import TokenLogprob as TokenLogprob
from .generation.tools import ToolCall as ToolCall
from .inputs.texts import InputError as InputError
from .inputs.texts import truncating as truncating
from .inputs.tokenizer import Tokenizer as Tokenizer
from .layers.audio import FrameConvolution as FrameConvolution
from .layers.audio import LogMelSpectrogram as LogMelSpectrogram
from .layers.audio import SpecAugment as SpecAugment
from .layers.blocks import DecoderBlock as DecoderBlock
from .layers.blocks import EncoderBlock as EncoderBlock
from .layers.feed_forward import GatedFeedForward as GatedFeedForward
from .layers.multi_head import MultiHeadCrossAttention as MultiHeadCrossAttention
from .layers.multi_head import MultiHeadSelfAttention as MultiHeadSelfAttention
from .layers.norm_and_dropout import RMSNorm as RMSNorm
from .layers.norm_and_dropout import SandwichNorm as SandwichNorm
from .layers.positional_encoding import PositionalEncoding as PositionalEncoding
from .layers.relative_positions import RelativePositionBias as RelativePositionBias
from .layers.relative_positions import RotaryPositions as RotaryPositions
from .loading import load as load
from .models.classifier import Classifier as Classifier
from .models.classify_image import ImageClassifier as ImageClassifier
from .models.language_model import LanguageModel as LanguageModel
from .models.masked_language_model import MaskedLanguageModel as MaskedLanguageModel
from .models.question_answerer import QuestionAnswerer as QuestionAnswerer
from .models.regressor import Regressor as Regressor
from .models.sentence_encoder import SentenceEncoder as SentenceEncoder
from .models.sequence_generator import SequenceGenerator as SequenceGenerator
from .models.tagger import Tagger as Tagger
from .models.transcriber import Transcriber as Transcriber
from .models.translator import Translator as Translator
from .networks.sized import DecoderOnly as DecoderOnly
from .networks.sized import EncoderDecoder as EncoderDecoder
from .networks.sized import EncoderOnly as EncoderOnly
from .networks.speech import SpeechEncoderDecoder as SpeechEncoderDecoder
from .networks.stacks import Decoder as Decoder
from .networks.stacks import Encoder as Encoder
from .pretrained import from_pretrained as from_pretrained
from .tasks.answer import Answer as Answer
from .tasks.classes import Prediction as Prediction
from .tasks.fill import Filling as Filling
from .tasks.generate import Continuation as Continuation
from .tasks.ranking import Ranked as Ranked
from .tasks.sequences import ScoredSequence as ScoredSequence
from .tasks.tag import Entity as Entity
from .tasks.transcripts import Segment as Segment
from .tasks.transcripts import Transcript as Transcript
from .tasks.translating import Translation as Translation
from .training.losses import Perplexity as Perplexity
from .training.losses import TokenAccuracy as TokenAccuracy
from .training.losses import TokenCrossentropy as TokenCrossentropy
from .training.recipe import TransformerSchedule as TransformerSchedule
from .training.runs import TrainingRun as TrainingRun
from .training.validation import TaskScores as TaskScores

__version__: str
__all__: list[str]

# What `load` and `from_pretrained` return. The file decides the task, so all methods are offered.
class _AnyModel(  # type: ignore[misc]
    Translator,
    Tagger,
    Classifier,
    LanguageModel,
    SentenceEncoder,
    Regressor,
    QuestionAnswerer,
    MaskedLanguageModel,
    ImageClassifier,
    Transcriber,
):
    classify: typing.Any
    dataset: typing.Any
    probabilities: typing.Any
    step: typing.Any
    score: typing.Any
