"""Reads a LoRA adapter as PEFT saves it, and turns down the kinds that cannot be merged into the base model."""

import logging
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from nspeed.convert.config import Config
from nspeed.convert.files import read_json
from nspeed.convert.readers.shards import check_same_weights, read_tensors
from nspeed.convert.readers.tensor_names import plays_no_part, renamed, unwrapped
from nspeed.convert.tensors import FLOAT_TYPES, CheckpointTensor
from nspeed.errors import CheckpointError

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")

MERGE_IN_PEFT = "Merge it with PEFT's `merge_and_unload`, and convert the result."

_TENSOR_NAME = re.compile(
    r"(?P<module>.+?)"
    r"(?:\.(?P<part>lora_(?:embedding_)?[AB]|lora_magnitude_vector|base_layer|modules_to_save|original_module)"
    r"(?:\.default)?"
    r"|\.token_adapter\.(?P<tokens>trainable_tokens_delta|base_layer))?"
    r"(?:\.(?P<leaf>weight|bias))?"
)
# Other initializations, such as PiSSA, OLoRA and LoftQ, begin by changing the base model's weights.
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal")
_UNMERGEABLE_VARIANTS = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("use_bdlora", "use_qalora"),
)
# Unsloth trains on a 4-bit copy, and merges into the model of floats that has the same name without this ending.
_UNSLOTH_COPY = re.compile(r"(unsloth/.+?)(-unsloth)?-bnb-4bit", re.IGNORECASE)

log = logging.getLogger("nspeed")


class _AdapterConfig(Config):
    """--config-file, which Config's messages offer, does not replace an adapter's config."""

    def refuse(self, key: str, reason: str) -> NoReturn:
        raise CheckpointError(f"{self._setting(key)}, but {reason}.")


@dataclass(frozen=True)
class Adapter:
    """`modules` maps a layer's name to its tensors, under names such as lora_A, lora_B.bias, base_layer or weight."""

    folder: Path
    config: Config
    modules: dict[str, dict[str, CheckpointTensor]] = field(default_factory=dict)
    # The names that layers had in training, with those of any wrappers. PEFT matched its patterns against these.
    wrapped_names: dict[str, str] = field(default_factory=dict)

    def rank(self, module: str) -> int:
        return self._for_module("r", "rank_pattern", module).count("r", 8)

    def scale(self, module: str) -> float:
        alpha, rank = self._for_module("lora_alpha", "alpha_pattern", module).number("lora_alpha", 8), self.rank(module)
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora", False) else rank)

    def trained_tokens(self, module: str) -> list[int]:
        """The rows that `trainable_tokens_delta` replaces."""
        listed = self.config.values.get("trainable_token_indices")
        if isinstance(listed, dict):
            # A head that is tied to the embedding follows it without being listed.
            matches = (ids for name, ids in listed.items() if module.endswith(unwrapped(name)))
            listed = next(matches, next(iter(listed.values()), None))
        if not isinstance(listed, list) or not all(type(token_id) is int for token_id in listed):
            self.config.refuse("trainable_token_indices", f"it must list the trained tokens of {module}")
        return listed

    def _for_module(self, key: str, patterns_key: str, module: str) -> Config:
        """As in PEFT, the first pattern that matches the end of the name, from a dot, overrides the setting."""
        targets = self.config.values.get("target_parameters")
        names = [module, self.wrapped_names.get(module, module)]
        if isinstance(targets, list) and any(f".{module}.weight".endswith(f".{target}") for target in targets):
            names = [f"{name}.weight" for name in names]
        for pattern, value in self.config.section(patterns_key).values.items():
            try:
                if any(re.fullmatch(rf"(.*\.)?({pattern})", name) for name in names):
                    return _AdapterConfig({key: value}, f"{patterns_key} in {self.config.origin}")
            except re.error:
                self.config.refuse(patterns_key, f"{pattern!r:.60} is not a regular expression")
        return self.config


def read_adapter(folder: Path) -> Adapter:
    path = folder / ADAPTER_CONFIG
    if not path.is_file():
        raise CheckpointError(f"{folder} has no {ADAPTER_CONFIG}. Give --lora the folder in which PEFT saved it.")
    adapter = Adapter(folder, _AdapterConfig(read_json(path), str(path)))
    _check_kind(adapter.config)
    files = _weight_files(folder)
    if not files:
        raise CheckpointError(f"{folder} has neither {' nor '.join(ADAPTER_WEIGHTS)}. Download the adapter again.")
    weights, *rivals = files
    stored = read_tensors(weights)
    for rival in rivals:
        check_same_weights(weights, stored, rival, "Move the wrong one away.")
    tensors = {name: tensor for name, tensor in renamed(stored, unwrapped).items() if not plays_no_part(name)}
    for wrapped in filter(None, (_TENSOR_NAME.fullmatch(name.removeprefix("base_model.model.")) for name in stored)):
        adapter.wrapped_names[unwrapped(wrapped["module"])] = wrapped["module"]
    if not tensors:
        raise CheckpointError(f"{weights} holds no tensors, so it would change nothing. Save the adapter again.")
    for name, tensor in tensors.items():
        found = _TENSOR_NAME.fullmatch(name)
        if found is None or tensor.dtype not in FLOAT_TYPES:
            raise CheckpointError(f"The tensor {name!r} in {weights} has type {tensor.dtype}. {MERGE_IN_PEFT}")
        part, leaf = found["part"] or found["tokens"], found["leaf"]
        if part == "original_module" and name.replace(".original_module", "") in tensors:
            continue  # The frozen twin of a module that was saved whole.
        role = f"{part}.bias" if leaf == "bias" else part
        if part in (None, "modules_to_save"):
            role = leaf or "parameter"
        adapter.modules.setdefault(found["module"], {})[role] = tensor
    return adapter


def adapter_base(folder: Path) -> tuple[str, str | None]:
    """The model that the adapter says it was trained on, which may be empty, and its revision."""
    settings = read_json(folder / ADAPTER_CONFIG)
    base, revision = (settings.get(key) for key in ("base_model_name_or_path", "revision"))
    if not isinstance(base, str):
        return "", None
    if copy := _UNSLOTH_COPY.fullmatch(base):
        log.info("The adapter was trained on %s, and is merged into its original, %s.", base, copy[1])
        return copy[1], None
    return base, revision if isinstance(revision, str) and revision else None


def _weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in ADAPTER_WEIGHTS if (folder / name).is_file()]


def holds_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file() and bool(_weight_files(folder))


def _check_kind(config: Config) -> None:
    if config.text("peft_type", "LORA") != "LORA":
        config.refuse("peft_type", f"nspeed merges only LORA. {MERGE_IN_PEFT[:-1]}")
    if config.has("init_lora_weights") and config.values["init_lora_weights"] not in _PLAIN_INITS:
        config.refuse("init_lora_weights", f"such an adapter may belong to altered base weights. {MERGE_IN_PEFT[:-1]}")
    config.refuse_any(_UNMERGEABLE_VARIANTS, f"nspeed does not merge this variant of LoRA. {MERGE_IN_PEFT[:-1]}")
