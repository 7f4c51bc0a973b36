import pytest
import torch

from nspeed.convert import open_checkpoint
from nspeed.errors import CheckpointError
from support.conversion import assert_logits_match, edit_config, edited_tensors
from support.models.checkpoints import tiny_checkpoint

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


@pytest.mark.parametrize("stored", [[EMBEDDING], [HEAD], [EMBEDDING, HEAD]], ids=str)
def test_a_tied_pair_is_stored_once(tmp_path, stored):
    with edited_tensors(tiny_checkpoint(tmp_path, tie_word_embeddings=True)) as tensors:
        embedding = tensors.pop(EMBEDDING)
        tensors.update({name: embedding.clone() for name in stored})
    assert "output.weight" not in open_checkpoint(tmp_path).tensors
    assert_logits_match(tmp_path)


def test_a_tied_config_with_a_different_head_keeps_the_head(tmp_path, caplog):
    assert_logits_match(edit_config(tiny_checkpoint(tmp_path), tie_word_embeddings=True))
    assert "values differ" in caplog.text


def test_an_untied_config_without_a_head_is_refused(tmp_path):
    edit_config(tiny_checkpoint(tmp_path, tie_word_embeddings=True), tie_word_embeddings=False)
    with pytest.raises(CheckpointError, match=r"lacks the output head lm_head\.weight.*tie_word_embeddings"):
        open_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("model_type", "prefix", "buffers"),
    [
        ("llama", "model.", ["layers.0.self_attn.rotary_emb.inv_freq"]),
        ("gpt2", "transformer.", ["h.0.attn.bias", "h.1.attn.masked_bias"]),
        ("gpt_neox", "gpt_neox.", ["layers.0.attention.bias", "layers.0.attention.masked_bias"]),
    ],
)
def test_old_checkpoints_have_buffers_and_no_prefix(tmp_path, model_type, prefix, buffers):
    with edited_tensors(tiny_checkpoint(tmp_path, model_type)) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix(prefix)] = tensors.pop(name)
        tensors.update({name: torch.ones(1, 1, 4, 4, dtype=torch.bool) for name in buffers})
    assert_logits_match(tmp_path)


@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        ("model.norm.weight", None, "lacks the tensor model.norm.weight"),
        ("model.norm.weight", torch.ones(63), r"model.norm.weight has shape \[63\], but the config gives \[64\]"),
        ("model.norm.weight", torch.ones(64, dtype=torch.int8), "model.norm.weight has type I8"),
        ("model.layers.0.self_attn.q_proj.bias", torch.ones(64), "no place: model.layers.0.self_attn.q_proj.bias"),
        ("norm.weight", torch.ones(64), "no place: norm.weight"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(tmp_path, name, tensor, message):
    with edited_tensors(tiny_checkpoint(tmp_path)) as tensors:
        if tensor is None:
            del tensors[name]
        else:
            tensors[name] = tensor
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


def test_layers_beyond_the_config_are_not_dropped(tmp_path):
    with pytest.raises(CheckpointError, match=r"no place: model\.layers\.1\..* and 6 more"):
        open_checkpoint(edit_config(tiny_checkpoint(tmp_path), num_hidden_layers=1))
