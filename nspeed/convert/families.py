"""Finds a family's module, by a config's model_type or by a file's architecture, and runs its two parts."""

import functools
import importlib
import pkgutil
from dataclasses import replace
from types import ModuleType

from nspeed import ir
from nspeed.convert.config import Config
from nspeed.convert.hparams import TOWERS_KEY, HParams, Weights
from nspeed.convert.layers import pooling, rope
from nspeed.convert.quantized.methods import quantization_method
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import CheckpointError, ModelFileError
from nspeed.formats.source import ModelSource

_PACKAGE = "nspeed.convert.models"  # Its docstring says what a family's module holds.


@functools.cache
def _families() -> dict[str, ModuleType]:
    """By model type. They are loaded as plug-ins, so there is no list to add a family to."""
    found: dict[str, ModuleType] = {}
    for module in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__):
        family = importlib.import_module(f"{_PACKAGE}.{module.name}")
        found |= dict.fromkeys((module.name, *getattr(family, "ALIASES", ())), family)
    return found


def model_types() -> list[str]:
    """The values of a config's `model_type` that can be converted."""
    return sorted(_families(), key=str.lower)


def family_names() -> list[str]:
    """The model types without their aliases."""
    return [name for name, family in _families().items() if family.__name__.endswith(f".{name}")]


def has_text_only_causal_class(model_type: str) -> bool:
    return getattr(_families().get(model_type), "TEXT_ONLY_CAUSAL_CLASS", False)


def pooling_types() -> list[str]:
    """The model types that can be embedders and rerankers."""
    return sorted(name for name, family in _families().items() if hasattr(family, "map_classifier"))


def map_classifier(tensor_map: TensorMap, config: Config) -> None:
    _families()[config.text("model_type")].map_classifier(tensor_map, config)


def tensor_map_for(config: Config) -> TensorMap:
    model_type = config.text("model_type")
    if model_type not in _families():
        raise CheckpointError(
            f"Models of type {model_type!r} are not supported. `ns-convert --list` shows the types that are."
        )
    quantization_method(config)  # It refuses a kind that cannot be read.
    config = replace(config, null_is_off=True)
    # transformers heeds these in every family.
    config.require("is_causal", True)
    if not getattr(_families()[model_type], "READS_PER_LAYER_CONFIG", False):
        config.require("per_layer_config", {})
    tensor_map: TensorMap = _families()[model_type].mapping(config)
    return tensor_map


def text_model_map(text: Config, module: str) -> TensorMap:
    """The tensor map of a decoder of any family, which a multimodal checkpoint holds under the name `module`."""
    text = text.with_defaults(model_type="llama")
    tensor_map = tensor_map_for(text)
    is_decoder = "token_embd.weight" in tensor_map.tensors and not tensor_map.embedding_copies
    if (
        not is_decoder
        or not HParams(tensor_map.metadata).flag("attention.causal", True)
        or TOWERS_KEY in tensor_map.metadata
    ):
        text.refuse("model_type", "the text model must be a plain decoder")
    inner = (f"{module}.", f"{module}.model.", f"model.{module}.", f"model.{module}.{tensor_map.base_prefix}")
    tensor_map.other_prefixes = (*inner, "model.")
    tensor_map.base_prefix = f"{module}.{tensor_map.base_prefix}"
    return tensor_map


def _building_family(hparams: HParams) -> ModuleType:
    name = hparams.architecture
    builders = [one for one in _families().values() if hasattr(one, "build") or hasattr(one, "build_states")]
    builders = [one for one in builders if name in (one.ARCHITECTURE, *getattr(one, "OTHER_ARCHITECTURES", ()))]
    special = [one for one in builders if hasattr(one, "claims") and one.claims(hparams)]
    usual = [one for one in builders if not hasattr(one, "claims")]
    if not special + usual:
        raise ModelFileError(
            f"The architecture {name!r} is not supported. `ns-convert --list` shows the models that are."
        )
    return (special + usual)[0]


def _tower_family(name: str) -> ModuleType:
    for family in _families().values():
        if getattr(family, "TOWERS", None) == name:
            return family
    raise ModelFileError(f"The towers of {name!r} are not supported. Upgrade nspeed.")


def projector_families() -> dict[str, ModuleType]:
    """The families that read llama.cpp's mmproj files, by the projector's type."""
    return {kind: family for family in _families().values() for kind in getattr(family, "PROJECTORS", ())}


def require_all_used(graph: ir.Graph, weights: Weights, part: str) -> None:
    used = {name for entry in graph.entries.values() for node in entry.nodes for name in node.weights.values()}
    if unused := sorted(weights.tensors.keys() - used - weights.folded):
        raise ModelFileError(
            f"The model has the tensor {unused[0]}, which nspeed's {part} does not use. This variant is not supported."
        )


def build_graph(source: ModelSource, hparams: HParams | None = None) -> ir.Graph:
    """Make and check the graph of a model from its GGUF metadata and tensors, whichever tool wrote them.

    A caller that wants to know which keys were read passes the source's `hparams`.
    """
    hparams, weights = hparams or HParams(source.metadata), Weights(source.tensors)
    family = _building_family(hparams)
    is_pooled = hasattr(family, "build_states") and (pooling.modes(hparams, weights) or _is_encoder(family, hparams))
    graph = (_pooled_graph if is_pooled else _decoder_graph)(family, hparams, weights)
    ir.check_graph(graph, {name: tensor.shape for name, tensor in source.tensors.items()})
    require_all_used(graph, weights, f"{hparams.architecture} architecture")
    return graph


def _is_encoder(family: ModuleType, hparams: HParams) -> bool:
    return not hasattr(family, "build") or hparams.architecture == getattr(family, "ENCODER_ARCHITECTURE", None)


def _pooled_graph(family: ModuleType, hparams: HParams, weights: Weights) -> ir.Graph:
    if not (modes := pooling.modes(hparams, weights)):
        raise ModelFileError(
            "The model's file does not say how its tokens' states become one vector. "
            "Convert the checkpoint with ns-convert, which reads that from it or takes --pooling."
        )
    if hparams.flag("attention.causal", not (is_encoder := _is_encoder(family, hparams))) == is_encoder:
        raise ModelFileError(f"The model's attention.causal is unusual for {hparams.architecture}, and not supported.")
    g = ir.Builder()
    states: ir.Value = family.build_states(g, hparams, weights)
    weights.skip("output")
    length = rope.context_length(hparams)
    length = min(length, hparams.count(pooling.MAX_LENGTH_KEY, length))
    hparams.skip("classifier.output_labels")  # llama.cpp's converter copies them from any config.
    if modes == [pooling.RANK]:
        score = family.build_score(g, states, hparams, weights)
        if weights.tensors[weights["cls.output"].weight].shape[:-1] > (1 if is_encoder else 2,):
            raise ModelFileError("The model is a classifier with several labels, and a reranker gives one score.")
        return g.pooled(ir.SCORE, score, length)
    output = ir.SCORE if hparams.flag(pooling.SCORES_KEY, False) else ir.EMBEDDING
    return g.pooled(output, pooling.build_vector(g, states, hparams, weights), length)


def _decoder_graph(family: ModuleType, hparams: HParams, weights: Weights) -> ir.Graph:
    if not hparams.flag("attention.causal", True):
        raise ModelFileError("The model's attention is not causal, so it cannot generate text.")
    g = ir.Builder()
    if towers := _tower_family(hparams.text(TOWERS_KEY)) if hparams.has(TOWERS_KEY) else None:
        towers.build_towers(g, hparams, weights)
    graph = g.decoder(family.build(g, hparams, weights), rope.context_length(hparams))
    if towers and hasattr(towers, "build_variants"):
        variants = towers.build_variants(graph.entries[ir.DECODER], hparams, weights)
        graph = ir.Graph({**graph.entries, **variants}, graph.context_length)
    return graph
