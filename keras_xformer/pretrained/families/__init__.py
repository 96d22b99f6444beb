"""The supported families, by the `model_type` in their config."""

from keras_xformer.pretrained.families import bart, bert, gpt2, llama, t5
from keras_xformer.pretrained.families.family import Family

FAMILIES: dict[str, Family] = {
    "bart": bart.BART,
    "bert": bert.BERT,
    "distilbert": bert.DISTILBERT,
    "gpt2": gpt2.GPT2,
    "llama": llama.LLAMA,
    "marian": bart.MARIAN,
    "roberta": bert.ROBERTA,
    "t5": t5.T5,
    "xlm-roberta": bert.XLM_ROBERTA,
}
