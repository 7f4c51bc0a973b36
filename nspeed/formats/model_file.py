"""A GGUF file read as a model: its graph, and its weights with their formats."""

import os
from typing import Self

from nspeed import ir
from nspeed.errors import ModelFileError
from nspeed.formats import descriptions
from nspeed.formats.gguf_file import GgufFile
from nspeed.formats.metadata import get_str
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weight_format import Plain
from nspeed.formats.weights import open_weight


class ModelFile:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._file = GgufFile(path)
        self.path = self._file.path
        self.metadata = self._file.metadata
        try:
            if ir.GRAPH_KEY not in self.metadata:
                raise ModelFileError(
                    f"{self.path} has no nspeed graph, so another tool wrote it. Use ns-convert on its checkpoint."
                )
            # The graph goes first: it has the format's version.
            self.graph = ir.from_json(get_str(self.metadata, ir.GRAPH_KEY))
            text = get_str(self.metadata, descriptions.WEIGHTS_KEY, None)
            described = descriptions.from_json(text) if text else {}
            self.weights = {name: open_weight(self._file, name, described.get(name)) for name in self._file.tensors}
        except BaseException:
            self.close()
            raise

    @property
    def is_quantized(self) -> bool:
        return not all(isinstance(weight.format, Plain) for weight in self.weights.values())

    def source(self) -> ModelSource:
        """The model with its weights decoded. It can be read until this file is closed."""
        metadata = {key: self.metadata[key] for key in self.metadata if key != descriptions.WEIGHTS_KEY}
        return ModelSource(metadata, {name: Tensor(one.shape, one.rows) for name, one in self.weights.items()})

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
