"""A GGUF file read as a model: its graph, and its weights with their formats."""

import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import fields, replace
from typing import Any, TypeAlias

import numpy as np

from nspeed import ir, limits
from nspeed.errors import ModelFileError, OutOfMemoryError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.gguf.reader import SPLIT_KEYS, GgufFile, GgufParts
from nspeed.formats.quality import QUALITY_KEYS
from nspeed.formats.source import Metadata, ModelSource, Tensor, matrix_shape
from nspeed.formats.weights import format_metadata
from nspeed.formats.weights.ggml_weights import GgmlWeight, open_ggml_weight, retiled, with_outer_scales
from nspeed.formats.weights.lookup_tables import LazyTable, lookup_tables
from nspeed.formats.weights.stored import PLAIN_FORMATS, Weight, stored_as
from nspeed.formats.weights.transforms import read_transforms
from nspeed.formats.weights.weight_format import Plain
from nspeed.utils.files import size_text
from nspeed.utils.platform.mapping import map_memory, without_huge_pages

# Gives the keys that a file lacks, such as the graph of one that another tool wrote. They override the file's own.
Completion: TypeAlias = Callable[[ModelSource], Metadata]

# These describe how one file stores the model, and would be false in a file made from it.
_STORAGE_KEYS = (format_metadata.WEIGHTS_KEY, format_metadata.EXACT_KEY, *QUALITY_KEYS, *SPLIT_KEYS)


class ModelFile(AbstractContextManager["ModelFile"]):
    """`nspeed.api.load.open_model_file` supplies the completion that another tool's file needs."""

    def __init__(self, path: str | os.PathLike[str], complete: Completion | None = None) -> None:
        self._parts = GgufParts(path)
        self.path = self._parts.path
        self.nbytes = self._parts.nbytes
        self.metadata: Metadata = self._parts.metadata
        try:
            # A stored graph goes first: it has the format's version.
            self._graph = _graph_in(self.metadata)
            text = get_str(self.metadata, format_metadata.WEIGHTS_KEY, None)
            described = format_metadata.from_json(text) if text else {}
            self.weights = _open_all(self._parts.holders, described)
            if complete:
                added = complete(ModelSource(self.metadata, self._tensors()))
                self.metadata = ChainMap(added, self.metadata)  # type: ignore[arg-type]  # It is only read.
                self._graph = _graph_in(added) or self._graph
        except BaseException:
            self.close()
            raise

    @property
    def graph(self) -> ir.Graph:
        if self._graph is None:
            raise ModelFileError(f"{self.path} has no nspeed graph, so another tool wrote it. Use nspeed.load.")
        return self._graph

    @graph.setter
    def graph(self, graph: ir.Graph) -> None:
        """For an mmproj file, whose graph can be made only beside its text model."""
        self._graph = graph

    def _tensors(self) -> dict[str, Tensor]:
        return {name: weight.tensor() for name, weight in self.weights.items()}

    @property
    def is_quantized(self) -> bool:
        return not all(isinstance(weight.format, Plain) for weight in self.weights.values())

    @property
    def running_weights(self) -> dict[str, Weight]:
        """Those that loading needs: not those of a part that the graph leaves out."""
        if self._graph is None:
            return self.weights
        entries = self.graph.entries.values()
        names = {name for entry in entries for node in entry.nodes for name in node.weights.values()}
        return {name: weight for name, weight in self.weights.items() if name in names}

    def source(self) -> ModelSource:
        """The model with its weights decoded. It can be read until this file is closed."""
        metadata = {key: self.metadata[key] for key in self.metadata if key not in _STORAGE_KEYS}
        return ModelSource(metadata, self._tensors())

    def retile(self, threads: int) -> None:
        """Re-tile all matrices of ggml blocks at once. Otherwise each is done alone, when its data is asked for.

        A large table that is only looked up is left until its rows are needed.
        """
        for name in lookup_tables(self._graph, self.weights) if self._graph else ():
            self.weights[name] = read_on_demand(self.weights[name])
        blocks = {name: weight for name, weight in self.running_weights.items() if isinstance(weight, GgmlWeight)}
        matrices = {name: weight for name, weight in blocks.items() if len(weight.shape) > 1 and weight.panels is None}
        self.weights.update(zip(matrices, retiled(list(matrices.values()), threads), strict=True))

    def close(self) -> None:
        self._parts.close()

    def __exit__(self, *exception: object) -> None:
        self.close()


def read_on_demand(table: Weight) -> Weight:
    """The same table, of which a lookup brings in little more than its row."""
    if not isinstance(table, GgmlWeight):
        table.file.expect_scattered_reads(table.name)
        return table
    if table.panels is not None:
        return table
    try:
        memory = map_memory(table.data_bytes)
    except OSError:
        raise OutOfMemoryError(
            f"The system refused to reserve {size_text(table.data_bytes)} for {table.name}. Use a smaller file."
        ) from None
    without_huge_pages(memory, 0, len(memory))
    kept: dict[str, Any] = {field.name: getattr(table, field.name) for field in fields(table)}
    panels = np.frombuffer(memory, np.uint8).reshape(table.panels_shape)
    return replace(LazyTable(**kept), file=table.file.duplicate(), panels=panels)


def _graph_in(metadata: Metadata) -> ir.Graph | None:
    return ir.from_json(get_str(metadata, ir.GRAPH_KEY)) if ir.GRAPH_KEY in metadata else None


def _open_all(
    holders: Mapping[str, GgufFile], described: Mapping[str, format_metadata.Description]
) -> dict[str, Weight]:
    transforms = read_transforms(holders, described)
    stored = [one.transform for one in described.values() if one.transform]
    parts = {name for one in stored for name in (one.order, one.scales)}
    weights = {name: _open(file, name, described.get(name)) for name, file in holders.items() if name not in parts}
    for name, transform in transforms.items():
        if name not in weights or weights[name].shape != described[name].shape:
            raise ModelFileError(f"{holders[name].path} is damaged: {name} does not have the shape that is listed.")
        weights[name] = replace(weights[name], transform=transform)
    return with_outer_scales(weights)


def _open(file: GgufFile, name: str, description: format_metadata.Description | None) -> Weight:
    info = file.tensors[name]
    if description and description.format:
        if stored_as(description.format, description.shape) != (info.ggml_type, info.shape):
            raise ModelFileError(f"{file.path} is damaged: {name} does not have the size of its format.")
        weight = Weight(file, name, description.shape, description.format, input_range=description.input_range)
    elif info.ggml_type in PLAIN_FORMATS:
        weight = Weight(file, name, info.shape, PLAIN_FORMATS[info.ggml_type])
    else:
        weight = open_ggml_weight(file, name)
    # Weights are read a few rows at a time, and re-tiled before the graph is checked.
    rows, columns = matrix_shape(weight.shape)
    if rows > limits.MAX_ROWS or columns > limits.MAX_WIDTH:
        raise ModelFileError(
            f"{file.path} holds {name} with the shape {list(weight.shape)}, "
            f"and the limits are {limits.MAX_ROWS:,} rows and {limits.MAX_WIDTH:,} columns."
        )
    return weight
