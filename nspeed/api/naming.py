"""Tells what a name that is no local file stands for: a ready file on the hub, a checkpoint, or an adapter."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from fnmatch import filter as matching

from nspeed.api.hub_gguf import model_files
from nspeed.convert.hub import adapter_folder
from nspeed.convert.lora.adapter import ADAPTER_CONFIG, adapter_base
from nspeed.errors import CheckpointError, OptionError
from nspeed.paths import ModelName, PathLike, split_name
from nspeed.quantize.weight_types import ALL_PRECISIONS, WEIGHT_TYPES
from nspeed.utils.hub import HUB_ID, known_files
from nspeed.utils.platform.shell import quoted

TAGS = tuple(dict.fromkeys([*WEIGHT_TYPES, "f32", *ALL_PRECISIONS]))
_SPELLINGS = {"fp32": "f32", "f16": "fp16"}
_WEIGHT_PATTERNS = ("*.safetensors", "*.safetensors.index.json", "pytorch_model*.bin*")


@dataclass(frozen=True)
class Checkpoint:
    """`model` and `lora` are each a folder or a hub id. `tag` is one of `TAGS`."""

    model: PathLike
    revision: str | None
    lora: PathLike | None
    tag: str | None


def own_tag(tag: str) -> str:
    return _SPELLINGS.get(tag.lower(), tag.lower())


def tag_options(tag: str) -> dict[str, str]:
    """The options of `quantize_model` that a tag stands for."""
    return {"weight_dtype" if tag in WEIGHT_TYPES else "precision": tag}


def identify(
    model: PathLike, revision: str | None, token: str | None, lora: PathLike | None = None
) -> Checkpoint | ModelName:
    """The name itself for a ready file. Of all that it stands for, only an adapter is downloaded."""
    if lora is not None and (not isinstance(lora, str | os.PathLike) or lora == ""):
        raise OptionError(f"lora must be a folder or a hub id, not {lora!r:.60}.")
    name = split_name(model, revision)
    files = _files(name, token)
    has_weights = any(not one.startswith("adapter_") for kind in _WEIGHT_PATTERNS for one in matching(files, kind))
    tag = None if name.tag is None else own_tag(name.tag)
    if name.is_on_hub and _is_ready(name, files, has_weights):
        return name._replace(tag=None) if tag == "latest" else name
    if tag not in (None, *TAGS):
        raise OptionError(f"{name.source} cannot be made as {name.tag!r}. After the colon, use {', '.join(TAGS)}.")
    if lora is not None and (adapter := split_name(lora)).is_on_hub and not (adapter.tag or adapter.file):
        lora = adapter.source
    if ADAPTER_CONFIG not in files or has_weights:
        return Checkpoint(name.source, name.revision, lora, tag)
    if lora is not None:
        raise OptionError(f"{name.source} is an adapter itself. With lora, name the base model.")
    return _with_base(name, tag, token)


def _files(name: ModelName, token: str | None) -> Collection[str]:
    if name.is_on_hub:
        return known_files(str(name.source), name.revision, token)
    try:
        return os.listdir(name.source)  # noqa: PTH208 (Path takes an empty name for the current folder)
    except (OSError, TypeError, ValueError):  # Conversion will say what is wrong.
        return ()


def _is_ready(name: ModelName, files: Collection[str], has_weights: bool) -> bool:
    """A repository that has both a checkpoint and GGUF files is the former, unless its name or the tag says not."""
    says_gguf = "gguf" in str(name.source).lower() or (name.tag is not None and own_tag(name.tag) not in TAGS)
    if name.file is not None or not files:
        return name.file is not None or says_gguf
    # An adapter's GGUF file is no model.
    return bool(model_files(files)) and (says_gguf or not (has_weights or ADAPTER_CONFIG in files))


def _with_base(name: ModelName, tag: str | None, token: str | None) -> Checkpoint:
    folder = adapter_folder(name.source, token, name.revision)
    base, revision = adapter_base(folder)
    # A path in an adapter from the hub is one on its author's machine.
    is_folder = not name.is_on_hub and os.path.isdir(base)  # noqa: PTH112
    if not (is_folder or HUB_ID.fullmatch(base)):
        problem = f"was trained on {base!r:.200}, which is not here" if base else "does not name its base model"
        command = f"ns-quantize BASE_MODEL --lora {quoted(name.source)}"
        raise CheckpointError(f"The adapter {name.source} {problem}. Use {command}.")
    return Checkpoint(base, None if is_folder else revision, name.source if name.revision is None else folder, tag)
