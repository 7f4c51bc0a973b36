"""Reads the pipeline of sentence-transformers: modules.json, and the settings of each module that it lists."""

import os
from dataclasses import dataclass
from pathlib import Path

from nspeed.convert.config import CONFIG_NAME, Config, optional_config
from nspeed.convert.files import read_document
from nspeed.convert.layers.pooling import MOST_MODULES
from nspeed.convert.readers.shards import is_inside
from nspeed.errors import CheckpointError
from nspeed.utils.validation import listed

MODULES_FILE = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
TRANSFORMER_SETTINGS = "sentence_*_config.json"
WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")

# The classes have moved between the library's packages, and kept their names.
_LIBRARY = "sentence_transformers."
_KINDS = ("Transformer", "Pooling", "Dense", "LayerNorm", "Normalize", "Dropout", "LogitScore")


@dataclass(frozen=True)
class Module:
    kind: str
    root: Path
    path: str  # Within the checkpoint.

    @property
    def folder(self) -> Path:
        return self.root / self.path

    @property
    def needs_config(self) -> bool:
        return self.kind not in ("Normalize", "Dropout")

    @property
    def has_weights(self) -> bool:
        return self.kind in ("Dense", "LayerNorm")

    @property
    def config(self) -> Config:
        if self.kind == "Transformer":
            return optional_config(
                min(self.folder.glob(TRANSFORMER_SETTINGS), default=self.folder / "sentence_bert_config.json")
            )
        path = self.folder / CONFIG_NAME
        if not self.needs_config or os.path.isfile(path):  # noqa: PTH113
            return optional_config(path)
        raise CheckpointError(f"{self.root} lacks {self.path}/{CONFIG_NAME}. Download the whole checkpoint.")


def read_modules(root: Path) -> list[Module]:
    """Empty for a checkpoint that sentence-transformers did not save. Otherwise the first is the transformer."""
    path = root / MODULES_FILE
    if not os.path.exists(path):  # noqa: PTH110
        return []
    entries = read_document(path)
    if not isinstance(entries, list) or not 0 < len(entries) <= MOST_MODULES:
        raise CheckpointError(f"{path} is not a list of 1 to {MOST_MODULES} modules. Repair it or download it again.")
    modules = [_module(entry, root) for entry in entries]
    if [module.kind == "Transformer" for module in modules] != [True] + [False] * (len(modules) - 1):
        raise CheckpointError(f"nspeed runs one Transformer module, which comes first, and {path} lists otherwise.")
    return modules


def _module(entry: object, root: Path) -> Module:
    origin = root / MODULES_FILE
    name, path = (entry.get("type"), entry.get("path")) if isinstance(entry, dict) else (None, None)
    if not isinstance(name, str) or not isinstance(path, str) or (path and not is_inside(path)):
        raise CheckpointError(f"A module in {origin} lacks a type, or a path inside the folder. Download it again.")
    kind = name.rpartition(".")[2]
    if not name.startswith(_LIBRARY) or kind not in _KINDS:
        raise CheckpointError(
            f"{origin} lists the module {name!r:.120}, which nspeed lacks, and without which the model's output would "
            f"be wrong. Use a model whose modules are {listed(_KINDS)}."
        )
    return Module(kind, root, path)


def transformer_folder(root: Path) -> Path:
    """The first releases of sentence-transformers saved the model in a folder of its own."""
    return next((one.folder for one in read_modules(root)), root)
