"""Finds a family's module, by a config's model_type or by a file's architecture, and runs its two parts."""

import functools
import importlib
import pkgutil
from dataclasses import replace
from typing import Any, Protocol, cast

from nspeed import ir
from nspeed.convert import models
from nspeed.convert.config import Config
from nspeed.convert.hparams import HParams, Weights
from nspeed.convert.layers import rope
from nspeed.convert.quantized.methods import quantization_method
from nspeed.convert.tensor_map import TensorMap
from nspeed.errors import CheckpointError, ModelFileError
from nspeed.formats.source import ModelSource

TOWERS_KEY = "nspeed.towers"  # The model type whose module builds the towers.


class Family(Protocol):
    """What a module in `models` holds.

    It may also have `ALIASES`, the other model types that its mapping reads. Where several modules share an
    architecture, one has `build`. Another may have its own if `claims(shape)` tells which files need it.
    A family that takes images or sounds has `build_towers`, which is like `build` and ends each entry with `g.tower`.
    Its `build_variants(decoder, shape, weights)` may give the entries that run such prompts in the decoder's place.
    """

    ARCHITECTURE: str  # llama.cpp's name for it.

    def mapping(self, config: Config) -> TensorMap:
        """State the GGUF keys, and where in the checkpoint each GGUF tensor comes from."""

    def build(self, g: ir.Builder, shape: HParams, weights: Weights) -> ir.Value:
        """Write the forward pass from GGUF keys and tensor names alone, and return the logits."""


@functools.cache
def _families() -> dict[str, Family]:
    found: dict[str, Family] = {}
    for module in pkgutil.iter_modules(models.__path__):
        family = cast(Family, importlib.import_module(f"{models.__name__}.{module.name}"))
        found |= dict.fromkeys((module.name, *getattr(family, "ALIASES", ())), family)
    return found


def model_types() -> list[str]:
    """The values of a config's `model_type` that can be converted."""
    return sorted(_families(), key=str.lower)


def _builder(shape: HParams) -> Family:
    builders = [one for one in _families().values() if shape.architecture == one.ARCHITECTURE and hasattr(one, "build")]
    special = [one for one in builders if hasattr(one, "claims") and one.claims(shape)]
    usual = [one for one in builders if not hasattr(one, "claims")]
    if not special + usual:
        raise ModelFileError(
            f"The architecture {shape.architecture!r} is not supported. `ns-convert --list` shows the models that are."
        )
    return (special + usual)[0]


def layout_for(config: Config) -> TensorMap:
    model_type = config.text("model_type")
    if model_type not in _families():
        raise CheckpointError(
            f"Models of type {model_type!r} are not supported. `ns-convert --list` shows the types that are."
        )
    quantization_method(config)  # It refuses a kind that cannot be read.
    config = replace(config, null_is_off=True)
    # transformers heeds these in every family.
    config.require("is_causal", True)
    config.require("per_layer_config", {})
    return _families()[model_type].mapping(config)


def build_graph(source: ModelSource) -> ir.Graph:
    """Make and check the graph of a model from its GGUF metadata and tensors, whichever tool wrote them."""
    shape, weights = HParams(source.metadata), Weights(source.tensors)
    family = _builder(shape)
    if not shape.flag("attention.causal", True):
        raise ModelFileError("The model's attention is not causal, so it cannot generate text.")
    g, owner = ir.Builder(), None
    if shape.has(TOWERS_KEY):
        if not hasattr(owner := _families().get(shape.text(TOWERS_KEY, "")), "build_towers"):
            raise ModelFileError(f"The towers of {shape.text(TOWERS_KEY, '')!r} are not supported. Upgrade nspeed.")
        cast(Any, owner).build_towers(g, shape, weights)
    graph = g.decoder(family.build(g, shape, weights), rope.context_length(shape))
    if hasattr(owner, "build_variants"):
        variants = cast(Any, owner).build_variants(graph.entries[ir.DECODER], shape, weights)
        graph = ir.Graph({**graph.entries, **variants}, graph.context_length)
    used = set(weights.folded)
    ir.check_graph(graph, {name: tensor.shape for name, tensor in source.tensors.items()})
    for entry in graph.entries.values():
        used.update(name for node in entry.nodes for name in node.weights.values())
    if unused := sorted(source.tensors.keys() - used):
        raise ModelFileError(
            f"The model has the tensor {unused[0]}, which nspeed's {shape.architecture} architecture does not use. "
            "This variant is not supported."
        )
    return graph
