"""Finds the files that hold a checkpoint's weights, and gathers their tensors. Two sets that differ are refused."""

import logging
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from pathlib import Path, PureWindowsPath

from nspeed.convert.config import Config
from nspeed.convert.files import read_json
from nspeed.convert.readers.safetensors_file import read_safetensors
from nspeed.convert.readers.tensor_names import plain_tensors, plays_no_part, unwrapped
from nspeed.convert.readers.torch_file import read_torch_file
from nspeed.convert.tensors import CheckpointTensor, same_values
from nspeed.errors import CheckpointError

log = logging.getLogger("nspeed")

_INDEX_SUFFIX = ".index.json"
_NAMED_BY = "transformers_weights"  # The config's key for a file that is read in place of the usual ones.
_KEEP_ONE = f'Move the wrong files away, or name the right file or index as "{_NAMED_BY}" in the config.'
# In transformers' order of preference.
_ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_USUAL_FILE = re.compile(r"model(-\d+-of-\d+)?\.safetensors|pytorch_model(-\d+-of-\d+)?\.bin")
# Where quantizers keep their settings if not in config.json, and the method of a file that names none.
SETTINGS_FILES = {
    "quantize_config.json": "gptq",
    "quant_config.json": "awq",
    "quantization_config.json": "auto-round",
    "hf_quant_config.json": "modelopt",
}
_WEIGHT_SUFFIXES = (".safetensors.index.json", ".safetensors", ".bin.index.json", ".bin", ".pt")


def entry_file(names: Collection[str], config: Config, checkpoint: object) -> str:
    """Choose among a checkpoint's file names the one that holds its weights, or lists the files that do."""
    if config.has(_NAMED_BY):
        name = config.text(_NAMED_BY)
        if not is_inside(name) or not name.endswith(_WEIGHT_SUFFIXES) or name not in names:
            config.refuse(_NAMED_BY, f"{checkpoint} has no weights or index of that name")
        return name
    # An index outlives its shards when the model is saved again, or when only the other format is downloaded.
    usual = sorted((name for name in _ENTRY_FILES if name in names), key=lambda name: _lacks_shards(name, names))
    if usual:
        return usual[0]
    # Quantizers name the file as they like, such as gptq_model-4bit-128g.safetensors.
    for suffix in _WEIGHT_SUFFIXES if any(name in names for name in SETTINGS_FILES) else ():
        found = sorted(name for name in names if name.endswith(suffix) and "/" not in name and name[0] != ".")
        if len(found) > 1:
            raise CheckpointError(f"{checkpoint} has several sets of weights: {', '.join(found)}. {_KEEP_ONE}")
        if found:
            return found[0]
    if any(name.startswith("adapter_model.") for name in names):  # Some trainers save the base's config.json with it.
        raise CheckpointError(
            f"{checkpoint} is an adapter, not a whole model. Give it to --lora of ns-convert BASE_MODEL."
        )
    raise CheckpointError(
        f"{checkpoint} has no weights: it needs one of {', '.join(_ENTRY_FILES)}. "
        "Download the whole checkpoint, or save the model with `save_pretrained`."
    )


def _lacks_shards(entry: str, names: Iterable[str]) -> bool:
    suffix = Path(entry.removesuffix(_INDEX_SUFFIX)).suffix
    return entry.endswith(_INDEX_SUFFIX) and not any(name.endswith(suffix) for name in names)


def is_inside(name: object) -> bool:
    """On any system: a Windows path has both kinds of slash, and may start with a drive or a host."""
    if not isinstance(name, str) or not name:
        return False
    path = PureWindowsPath(name)
    return not path.anchor and ".." not in path.parts


def weight_map(entry: Path) -> dict[str, str]:
    """The file that an index gives for each tensor. A lone file has no index."""
    if not entry.name.endswith(_INDEX_SUFFIX):
        return {}
    places = read_json(entry).get("weight_map")
    if not isinstance(places, dict) or not places or not all(map(is_inside, places.values())):
        raise CheckpointError(f"{entry} has no weight_map that names files in its own folder. Download it again.")
    return places


def shard_names(folder: Path, entry: str) -> list[str]:
    return sorted(set(weight_map(folder / entry).values())) or [entry]


def rival_files(names: Iterable[str], entry: str, shards: Collection[str], config: Config) -> list[str]:
    """Other files that may hold a second set of weights. An index rules out unlisted shards of its own format."""
    if config.has(_NAMED_BY):
        return []
    own = Path(entry.removesuffix(_INDEX_SUFFIX))
    matches = (match for match in map(_USUAL_FILE.fullmatch, sorted(names)) if match and match[0] not in shards)
    is_index = entry.endswith(_INDEX_SUFFIX)
    return [match[0] for match in matches if not (is_index and match[0].endswith(own.suffix) and match[0] != own.name)]


def _listing(folder: Path, config: Config) -> list[str]:
    named = [config.text(_NAMED_BY)] if config.has(_NAMED_BY) else []
    return [name for name in (*(path.name for path in folder.glob("*")), *named) if os.path.isfile(folder / name)]  # noqa: PTH113


def weight_files(folder: Path, config: Config) -> list[Path]:
    """The entry file, and then the shards if it is an index."""
    entry = folder / entry_file(_listing(folder, config), config, folder)
    shards = sorted(set(weight_map(entry).values()))
    if missing := [name for name in shards if not os.path.isfile(folder / name)]:  # noqa: PTH113
        raise CheckpointError(
            f"{folder} lacks {', '.join(missing)}, which {entry.name} names. Download the checkpoint again."
        )
    return [entry, *(folder / name for name in shards)]


def read_tensors(path: Path) -> dict[str, CheckpointTensor]:
    tensors = read_safetensors(path) if path.suffix.lower() == ".safetensors" else read_torch_file(path)
    return {name: replace(tensor, origin=str(path)) for name, tensor in tensors.items()}


def read_weights(folder: Path, config: Config) -> dict[str, CheckpointTensor]:
    """The checkpoint's tensors, under the names that the bare model gives them."""
    entry, *shards = weight_files(folder, config)
    stored = _gathered(folder, entry, shards) if shards else read_tensors(entry)
    tensors = plain_tensors(stored, config)
    for name in rival_files(_listing(folder, config), entry.name, [path.name for path in shards or [entry]], config):
        check_same_weights(entry, stored, folder / name, _KEEP_ONE)
    return tensors


def _gathered(folder: Path, index: Path, shards: list[Path]) -> dict[str, CheckpointTensor]:
    """The tensors of all shards. If several shards hold a tensor, the index decides which one counts."""
    places, contents = weight_map(index), {path: read_tensors(path) for path in shards}
    placed = {name: contents[folder / file][name] for name, file in places.items() if name in contents[folder / file]}
    unplaced: dict[str, CheckpointTensor] = {}
    for name, tensor in (item for tensors in contents.values() for item in tensors.items() if item[0] not in placed):
        first = unplaced.setdefault(name, tensor)
        if first is not tensor and not same_values(first, tensor):
            raise CheckpointError(
                f"{first.origin} and {tensor.origin} hold different values of {name}, and {index.name} names "
                "neither for it. Save or download the checkpoint again."
            )
    return placed | unplaced


def check_same_weights(entry: Path, tensors: Mapping[str, CheckpointTensor], rival: Path, way_out: str) -> None:
    """Refuse a `rival` that is not a copy. A copy may have another float type, or lack the base model's prefix."""
    try:
        theirs = read_tensors(rival)
    except CheckpointError as error:
        log.warning("The weights are those of %s. %s could not be compared with them: %s", entry, rival.name, error)
        return
    ours = {unwrapped(name): tensor for name, tensor in tensors.items()}
    # DeepSpeed's ZeRO-3 saves empty stand-ins, and the real weights are gathered from its own files afterwards.
    theirs = {unwrapped(name): tensor for name, tensor in theirs.items() if 0 not in tensor.shape}
    pairings = [(ours, theirs), (_without_first_part(ours), theirs), (ours, _without_first_part(theirs))]
    ours, theirs = max(pairings, key=lambda pair: len(pair[0].keys() & pair[1].keys()))
    shared = [name for name in theirs if name in ours and not plays_no_part(name)]
    different = (name for name in shared if not same_values(ours[name], theirs[name])) if shared else iter(theirs)
    if name := next(different, None):
        raise CheckpointError(
            f"{entry.parent} has two sets of weights: {entry.name} and {rival.name} differ in {name}. {way_out}"
        )


def _without_first_part(tensors: Mapping[str, CheckpointTensor]) -> dict[str, CheckpointTensor]:
    return {name.partition(".")[2]: tensor for name, tensor in tensors.items()}


def explain_missing(folder: Path, config: Config, spellings: Collection[str]) -> str | None:
    """Why a tensor of one of these names was not found, if the index promised it."""
    entry = weight_files(folder, config)[0]
    for name, file in weight_map(entry).items():
        if unwrapped(name) in spellings:
            return f"{folder / file} lacks the tensor {name}, which {entry.name} places in it. Download both again."
    return None
