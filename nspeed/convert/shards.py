"""Finds the files that hold a checkpoint's weights, and gathers their tensors."""

from collections.abc import Collection
from pathlib import Path

from nspeed.convert.files import read_json
from nspeed.convert.safetensors_file import read_safetensors
from nspeed.convert.tensors import CheckpointTensor
from nspeed.convert.torch_file import read_torch_file
from nspeed.errors import CheckpointError

_INDEX_SUFFIX = ".index.json"
# In transformers' order of preference.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
# Where quantizers keep their settings if not in config.json, and the method of a file that names none.
SETTINGS_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq", "quantization_config.json": "auto-round"}
_WEIGHT_SUFFIXES = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt")


def entry_file(names: Collection[str], checkpoint: object) -> str:
    """Choose among a checkpoint's file names the one that holds its weights, or lists the files that do."""
    for name in _ENTRY_FILES:
        if name in names:
            return name
    # Quantizers name the file as they like, such as gptq_model-4bit-128g.safetensors.
    for suffix in _WEIGHT_SUFFIXES if any(name in names for name in SETTINGS_FILES) else ():
        found = sorted(name for name in names if name.endswith(suffix) and "/" not in name and name[0] != ".")
        if len(found) > 1:
            raise CheckpointError(
                f"{checkpoint} has several sets of weights: {', '.join(found)}. Keep one in a folder."
            )
        if found:
            return found[0]
    raise CheckpointError(
        f"{checkpoint} has no weights: it needs one of {', '.join(_ENTRY_FILES)}. "
        "Download the whole checkpoint, or save the model with `save_pretrained`."
    )


def shard_names(entry: Path) -> list[str]:
    if not entry.name.endswith(_INDEX_SUFFIX):
        return [entry.name]
    weight_map = read_json(entry).get("weight_map")
    names = list(weight_map.values()) if isinstance(weight_map, dict) else []
    if not names or not all(isinstance(name, str) and name == Path(name).name for name in names):
        raise CheckpointError(f"{entry} has no weight_map that names files in its own folder. Download it again.")
    return sorted(set(names))


def weight_files(folder: Path) -> list[Path]:
    entry = folder / entry_file([path.name for path in folder.glob("*") if path.exists()], folder)
    names = shard_names(entry)
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise CheckpointError(f"{folder} lacks {', '.join(missing)}. Download the checkpoint again.")
    return [folder / name for name in names]


def read_weights(folder: Path) -> dict[str, CheckpointTensor]:
    tensors: dict[str, CheckpointTensor] = {}
    for path in weight_files(folder):
        tensors |= read_safetensors(path) if path.suffix == ".safetensors" else read_torch_file(path)
    return tensors
