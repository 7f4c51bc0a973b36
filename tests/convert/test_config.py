import json
import logging
import re

import pytest

from nspeed.convert import open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.errors import CheckpointError
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.conversion import assert_logits_match, edit_config
from support.models.checkpoints import tiny_checkpoint


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"model_type": "mamba"}, "'mamba' are not supported.*ns-convert --list"),
        ({"model_type": None}, "model_type to null"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        ({"hidden_act": "mish"}, 'hidden_act to "mish"'),
        ({"is_causal": False}, "is_causal to false"),
        ({"model_type": "t5", "is_encoder_decoder": False}, "is_encoder_decoder to false"),
        ({"model_type": "whisper", "is_encoder_decoder": False}, "is_encoder_decoder to false"),
        ({"sliding_window": 128}, "sliding_window to 128"),
        ({"hidden_size": "wide"}, 'hidden_size to "wide", but it must be a positive whole number'),
        ({"num_attention_heads": 0}, "num_attention_heads to 0"),
        ({"num_hidden_layers": 10**9}, "1000000000 layers"),
        ({"num_key_value_heads": 5}, "which 5 heads cannot share"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps to NaN"),
        ({"mlp_bias": "no"}, "true or false"),
        ({"head_dim": 15}, "cannot turn 15 of a head's 15"),
        ({"partial_rotary_factor": 0.5, "auto_map": {"AutoModel": "own.Model"}}, "partial_rotary_factor to 0.5"),
        ({"is_causal": None}, "is_causal to null"),
        ({"rope_theta": 1}, "must be above 1"),
        ({"rope_scaling": "yarn"}, "must be an object"),
        ({"rope_scaling": {"type": "spiral"}}, 'type to "spiral"'),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling in config.json lacks factor"),
        ({"rope_parameters": {"rope_type": "longrope", "long_factor": [1, 2]}}, "a list of 64 positive numbers"),
        ({"model_type": "gpt2", "add_cross_attention": True}, "add_cross_attention to true"),
        ({"model_type": "gpt2", "n_embd": 768, "n_head": 7}, "n_embd is 768"),
        ({"model_type": "gpt_neox", "head_dim": 8}, "head_dim to 8"),
        ({"model_type": "gpt_neox", "rotary_pct": 2}, "cannot turn 192"),
    ],
)
def test_a_config_that_cannot_be_followed_is_refused(values, message):
    with pytest.raises(CheckpointError, match=message):
        tensor_map_for(Config({"model_type": "llama", **values}, "config.json"))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "has no config.json"),
        (b"", "not valid JSON"),
        (b'{"model_type": "llama",}', "not valid JSON.*line 1"),
        (b"\xff\x00\x80 binary", "not valid JSON"),
        (b"[]", "does not hold a JSON object"),
    ],
)
def test_an_unreadable_config_is_named(tmp_path, content, message):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(tmp_path)


def test_a_byte_order_mark_is_fine(tmp_path):
    path = tiny_checkpoint(tmp_path) / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert open_checkpoint(tmp_path).metadata["llama.block_count"] == 2


def test_a_config_file_stands_in_for_the_folders_own(tmp_path):
    folder, other = tiny_checkpoint(tmp_path / "model"), tmp_path / "other.json"
    other.write_text(json.dumps(json.loads((folder / "config.json").read_text()) | {"max_position_embeddings": 99}))
    assert open_checkpoint(folder, config_file=other).metadata["llama.context_length"] == 99
    (folder / "config.json").unlink()
    assert open_checkpoint(folder, config_file=other).metadata["llama.context_length"] == 99
    with pytest.raises(CheckpointError, match=r"absent\.json cannot be read"):
        open_checkpoint(folder, config_file=tmp_path / "absent.json")


def test_a_config_file_also_gives_the_eos_ids(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model")
    other = edit_config(tiny_checkpoint(tmp_path / "other"), eos_token_id=[2, 7]) / "config.json"
    (folder / "generation_config.json").unlink()
    (folder / "config.json").write_text("{broken")
    assert Tokenizer(open_checkpoint(folder, config_file=other).metadata).eos_token_ids == (2, 7, 0)
    (folder / "tokenizer.json").unlink()
    with pytest.raises(CheckpointError, match=re.escape(str(folder))):
        open_checkpoint(folder, config_file=other)


def test_gpt2_takes_the_common_key_names(tmp_path):
    folder = tiny_checkpoint(tmp_path, "gpt2")
    assert_logits_match(edit_config(folder, without=["n_embd", "n_head"], hidden_size=64, num_attention_heads=2))


def test_remote_code_never_runs(tmp_path, caplog):
    folder, marker = tiny_checkpoint(tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    with caplog.at_level(logging.WARNING, "nspeed"):
        open_checkpoint(folder)
    assert "own code is never run" in caplog.text
    with pytest.raises(CheckpointError, match="'custom' are not supported"):
        open_checkpoint(edit_config(folder, model_type="custom"))
    assert not marker.exists()
