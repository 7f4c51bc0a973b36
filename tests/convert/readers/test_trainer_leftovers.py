"""State dicts as trainers save them: with their wrappers' names, and with tensors that the logits do not need."""

import io
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.errors import CheckpointError
from support.conversion import TOKENS, convert, edit_config, edited_tensors, rename_tensors
from support.models.checkpoints import reference_logits, reference_model, tiny_checkpoint


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("original"))
    return folder, reference_logits(folder, TOKENS)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "run")


def assert_converts(folder, original):
    with nspeed.load(convert(folder), threads=1) as model:
        np.testing.assert_allclose(model.logits(TOKENS), original[1], rtol=0, atol=1e-4)


def test_torchs_own_wrappers_are_seen_through(folder, original):
    model = reference_model(folder)
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    wrapped = torch.nn.DataParallel(model)
    save_file({name: tensor.detach() for name, tensor in wrapped.named_parameters()}, folder / "model.safetensors")
    assert_converts(folder, original)


@pytest.mark.parametrize(
    "rule",
    [
        (r"^", "module.module."),
        (r"^", "_orig_mod.base_model.model."),
        (r"^", "pretrained_model."),
        (r"^", "model."),
        (r"^", "policy.net."),
        (r"^model\.", "model._orig_mod."),
        (r"(layers\.\d+|^model)\.", r"\1._fsdp_wrapped_module._checkpoint_wrapped_module."),
        (r"_proj\.", "_proj.base_layer."),
        (r"^lm_head\.", "lm_head.modules_to_save.default."),
    ],
    ids=lambda rule: rule[1],
)
def test_wrappers_in_the_names_change_nothing(folder, original, rule):
    rename_tensors(folder, rule)
    assert_converts(folder, original)


def test_tensors_that_play_no_part_are_left_out(folder, original):
    names = ["v_head.summary.weight", "value_head.bias", "score.weight", "medusa_head.0.0.linear.weight"]
    names += ["model.position_ids", "model.layers.0.mlp._extra_state", "model.rotary_emb.cos_cached"]
    with edited_tensors(folder) as tensors:
        tensors["lm_head.modules_to_save.default.weight"] = head = tensors.pop("lm_head.weight")
        tensors["lm_head.original_module.weight"] = -head
        tensors.update({name: torch.ones(1, 64) for name in names})
    assert_converts(folder, original)


def test_extra_state_in_a_pickle_need_not_be_a_tensor(folder, original):
    state = reference_model(folder).state_dict() | {"model._extra_state": None, "_extra_state": io.BytesIO(b"fp8")}
    torch.save(state, folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()
    assert_converts(folder, original)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("score.weight", r"model\.safetensors has tensors .* no place: score\.weight"),
        ("model.layers.0.self_attn.v_head.weight", "no place"),
        ("model.layers.0.mlp.up_proj.input_scale", "no place"),
        ("module.model.norm.weight", r"two versions of one tensor, model\.norm\.weight and module\."),
    ],
)
def test_a_tensor_that_could_matter_is_never_dropped(folder, name, message):
    with edited_tensors(edit_config(folder, architectures=["LlamaForSequenceClassification"])) as tensors:
        tensors[name] = torch.ones(64)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(folder)


def test_two_models_in_one_file_are_named(folder):
    rename_tensors(folder, (r"^", "student."))
    with edited_tensors(folder) as tensors:
        tensors.update({name.replace("student", "teacher"): -tensor for name, tensor in tensors.items()})
    with pytest.raises(CheckpointError, match=r"model\.safetensors has .* prefix 'student\.' and 'teacher\.'"):
        open_checkpoint(folder)
