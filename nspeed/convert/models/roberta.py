"""RoBERTa and XLM-RoBERTa: BERT with positions that start after the padding token's id."""

from nspeed.convert.config import Config
from nspeed.convert.layers import encoder
from nspeed.convert.models import bert
from nspeed.convert.tensor_map import TensorMap

ALIASES = ("xlm-roberta",)
ARCHITECTURE = bert.ARCHITECTURE


def mapping(config: Config) -> TensorMap:
    sizes = encoder.read_sizes(config, vocab=50265 if config.text("model_type") == "roberta" else 30522, length=512)
    return bert.map_model(config, sizes, "roberta.", padding=config.token_id("pad_token_id", 1))


def map_classifier(tensor_map: TensorMap, config: Config) -> None:
    encoder.map_classifier(tensor_map, "classifier.dense", "classifier.out_proj")
