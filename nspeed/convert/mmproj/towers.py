"""Checks that an mmproj file fits a text model, and makes the graph of its towers."""

import json

import numpy as np

from nspeed import ir
from nspeed.convert.families import projector_families, require_all_used
from nspeed.convert.hparams import ARCHITECTURE_KEY, HParams, Weights
from nspeed.convert.layers import rope
from nspeed.convert.mmproj.reader import Mmproj, TextModel, is_mmproj, projector_type
from nspeed.errors import ModelFileError
from nspeed.formats.gguf.metadata import get_bool, get_int
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Metadata, ModelSource
from nspeed.media.settings import MEDIA_KEY, MediaSettings, media_settings
from nspeed.utils.validation import listed


def takes_mmproj(text: Metadata) -> bool:
    architecture = text.get(ARCHITECTURE_KEY)
    return any(architecture in family.PROJECTORS[kind] for kind, family in projector_families().items())


def misfit(metadata: Metadata, text: Metadata) -> str | None:
    """Why the file with these keys cannot serve this text model, as the rest of a sentence about that file."""
    if not is_mmproj(metadata):
        return "is not an mmproj file"
    if not get_bool(metadata, "clip.has_vision_encoder", False):
        return "has no vision tower, and nspeed takes only images through an mmproj"
    kind, known, hparams = projector_type(metadata), projector_families(), HParams(text)
    if kind not in known:
        return f"has a projector of the type {kind!r:.60}, and nspeed runs only {listed(sorted(known))}"
    if hparams.architecture not in known[kind].PROJECTORS[kind]:
        return f"has a projector of the type {kind}, which does not fit a {hparams.architecture} model"
    if (width := get_int(metadata, "clip.vision.projection_dim", 0)) != hparams.width:
        return f"is for a model of width {width}, and this one's is {hparams.width}"
    return None


def require_fit(file: ModelFile, text: Metadata) -> None:
    if problem := misfit(file.metadata, text) or (not file.weights and "holds no weights"):
        raise ModelFileError(f"{file.path} {problem}. Name the mmproj file that was published with this model.")


def read_towers(file: ModelFile, text: TextModel) -> dict[str, MediaSettings]:
    """Give the file the graph of its towers, with just the weights that those read, and return its settings."""
    require_fit(file, text.metadata)
    try:
        with np.errstate(all="ignore"):  # The graph's check refuses what is not finite.
            file.graph, settings = _build(Mmproj(file, text))
    except (ModelFileError, ArithmeticError, LookupError, ValueError) as error:  # A build computes with what it finds.
        raise ModelFileError(f"{file.path} cannot serve as this model's mmproj. {error}") from error
    return settings


def _build(mmproj: Mmproj) -> tuple[ir.Graph, dict[str, MediaSettings]]:
    family = projector_families()[mmproj.kind]
    settings = family.from_mmproj(mmproj)
    source = ModelSource({ARCHITECTURE_KEY: mmproj.kind, **mmproj.keys}, mmproj.tensors)
    g, weights = ir.Builder(), Weights(source.tensors)
    family.build_towers(g, HParams(source.metadata), weights)
    # A builder ends with a decoder, and this one's is in another file.
    graph = ir.Graph(g.decoder(g.tokens, 1).of_kind(ir.EntryKind.TOWER), rope.context_length(mmproj.text))
    ir.check_graph(graph, {name: tensor.shape for name, tensor in source.tensors.items()})
    require_all_used(graph, weights, f"{mmproj.kind} projector")
    return graph, media_settings({MEDIA_KEY: json.dumps({"image": settings})})
