"""What trainers leave in a state dict: the names of their wrappers, and tensors that play no part in the logits."""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace

from nspeed.convert.config import Config
from nspeed.convert.tensors import CheckpointTensor, same_values
from nspeed.errors import CheckpointError

# The attributes under which torch.compile, DDP and DeepSpeed, FSDP, activation checkpointing and Lightning Fabric
# keep a module. They may wrap any submodule too.
_WRAPPERS = re.compile(
    r"(?:^|(?<=\.))(?:_orig_mod|module|_fsdp_wrapped_module|_fpw_module|_checkpoint_wrapped_module|_forward_module)\."
)
# PEFT's model, and TRL's with a value head.
_OUTER_MODELS = re.compile(r"^(?:base_model\.model\.|pretrained_model\.)+")
_PEFT_LAYERS = re.compile(r"\.(?:base_layer|modules_to_save\.default)(?=\.)")
_UNUSED = re.compile(
    # Transformer Engine's fp8 statistics, and buffers that the model computes from its config.
    r"(?:^|\.)(?:_extra_state\d*|position_ids|masked_bias|rotary_emb\.(?:(?:original_)?inv_freq|cos_cached|sin_cached))$"
    # Heads that only read the last hidden state: for values, for multiple choice, and for speculative decoding (MTP).
    r"|^(?:model\.)?(?:v_head|value_head|multiple_choice_head|medusa_head|mtp|mtp_layers)\."
)
_CLASSIFIER = re.compile(r"(?:score|classifier)\.")
_GENERATES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")


def unwrapped(name: str) -> str:
    return _OUTER_MODELS.sub("", _WRAPPERS.sub("", name))


def plays_no_part(name: str) -> bool:
    return bool(_UNUSED.search(name))


def renamed(tensors: Mapping[str, CheckpointTensor], rename: Callable[[str], str]) -> dict[str, CheckpointTensor]:
    """The tensors under their new names. Two that get the same name must be equal."""
    old_names: dict[str, str] = {}
    for name, tensor in tensors.items():
        first = old_names.setdefault(rename(name), name)
        if first != name and not plays_no_part(rename(name)) and not same_values(tensors[first], tensor):
            raise CheckpointError(
                f"{tensor.origin} holds two versions of one tensor, {first} and {name}. Save only one of the models."
            )
    return {new: tensors[old] for new, old in old_names.items()}


def plain_tensors(stored: Mapping[str, CheckpointTensor], config: Config) -> dict[str, CheckpointTensor]:
    """A whole model's tensors under its own names. Those that the logits do not depend on are marked as spare."""
    # PEFT keeps the frozen original beside a module that it trains whole.
    trained = (name for name in stored if ".modules_to_save.default." in name)
    frozen = {name.replace(".modules_to_save.default.", ".original_module.") for name in trained}
    active = {name: tensor for name, tensor in stored.items() if name not in frozen}
    tensors = renamed(active, lambda name: _PEFT_LAYERS.sub("", unwrapped(name)))
    # In a classifier or a reward model, that head gives the logits.
    classes = config.values.get("architectures")
    generates = isinstance(classes, list) and bool(classes) and all(str(one).endswith(_GENERATES) for one in classes)
    return {
        name: replace(tensor, spare=True) if plays_no_part(name) or (generates and _CLASSIFIER.match(name)) else tensor
        for name, tensor in tensors.items()
    }


def without_outer_prefix(
    tensors: Mapping[str, CheckpointTensor], known: Collection[str]
) -> dict[str, CheckpointTensor]:
    """Drop a prefix that all names share if none is `known` with it, as when a training module wrapped the model."""
    names, prefix = [name for name, tensor in tensors.items() if not tensor.spare], ""
    while not any(name.removeprefix(prefix) in known for name in names):
        starts = {name.removeprefix(prefix).partition(".")[:2] for name in names}
        if len(starts) != 1 or not (start := starts.pop())[1]:
            return dict(tensors)
        prefix += "".join(start)
    inner = {name.removeprefix(prefix): tensor for name, tensor in tensors.items()}
    return {name: replace(tensor, spare=True) if plays_no_part(name) else tensor for name, tensor in inner.items()}
