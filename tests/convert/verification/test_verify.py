import json
import sys

import pytest
from safetensors.numpy import load_file, save_file
from tokenizers import Tokenizer, pre_tokenizers

from nspeed.convert import open_checkpoint
from nspeed.convert.verification.verify import verify
from nspeed.errors import CheckpointError, OptionError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.quantize.config import Settings
from nspeed.quantize.options import RTN
from nspeed.quantize.pipeline import quantize
from support.conversion import convert, edit_config
from support.models.checkpoints import SIZES, tiny_checkpoint


def mismatches(verification):
    assert not verification.ok
    return {line.partition(":")[0] for line in verification.lines() if "MISMATCH" in line}


@pytest.mark.parametrize("outtype", ["f32", "f16", "bf16"])
@pytest.mark.parametrize("model_type", SIZES)
def test_a_faithful_file_passes_in_silence(tmp_path, capfd, model_type, outtype):
    path = convert(tiny_checkpoint(tmp_path, model_type), outtype)
    capfd.readouterr()
    verification = verify(path, tmp_path)
    assert verification.ok, verification.lines()
    names = [line.partition(": ok")[0] for line in verification.lines()]
    assert names == ["Token ids", "Chat ids", "Logits", "Greedy tokens"]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    "config",
    [
        {"max_position_embeddings": 8},
        {"max_position_embeddings": 16, "rope_scaling": {"type": "dynamic", "factor": 2.0}},
        {"vocab_size": 300},
    ],
    ids=str,
)
def test_small_models_and_growing_rope_pass(tmp_path, config):
    verification = verify(convert(tiny_checkpoint(tmp_path, **config)), tmp_path)
    assert verification.ok, verification.lines()


@pytest.mark.parametrize("outtype", ["f32", "f16", "bf16"])
def test_a_file_with_one_tampered_row_fails(tmp_path, outtype):
    path = convert(tiny_checkpoint(tmp_path), outtype)
    with GgufFile(path) as file:
        tensor = file.tensors["blk.0.attn_k.weight"]
        row = file.read(tensor.name, 0, tensor.nbytes // tensor.shape[0]).tobytes()
    path.write_bytes(path.read_bytes().replace(row, bytes(len(row))))
    assert "Logits" in mismatches(verify(path, tmp_path))


def test_another_models_file_fails(tmp_path):
    path = convert(tiny_checkpoint(tmp_path / "one"))
    assert mismatches(verify(path, tiny_checkpoint(tmp_path / "two", seed=1))) == {"Logits", "Greedy tokens"}
    assert mismatches(verify(path, tiny_checkpoint(tmp_path / "three", vocab_size=400))) == {"Logits"}


def test_another_tokenizer_or_template_fails(tmp_path):
    path = convert(tiny_checkpoint(tmp_path))
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert mismatches(verify(path, tmp_path)) == {"Chat ids"}
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    tokenizer["model"]["merges"] = []
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    assert "Token ids" in mismatches(verify(path, tmp_path))


def test_the_config_file_reaches_transformers_too(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model")
    other = edit_config(tiny_checkpoint(tmp_path / "other"), hidden_act="relu") / "config.json"
    path = convert(folder, config_file=other)
    assert verify(path, folder, config_file=other).ok
    assert not verify(path, folder).ok


def test_a_config_with_a_byte_order_mark_can_be_verified(tmp_path):
    path = tiny_checkpoint(tmp_path) / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig")
    assert verify(convert(tmp_path), tmp_path).ok


def test_remote_code_never_runs(tmp_path):
    folder, marker = tiny_checkpoint(tmp_path / "model"), tmp_path / "ran"
    (folder / "custom.py").write_text(f"open({str(marker)!r}, 'w').close()")
    edit_config(folder, auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"})
    assert verify(convert(folder), folder).ok
    assert not marker.exists()


def test_a_quantized_file_is_refused(tmp_path):
    quantize(open_checkpoint(tiny_checkpoint(tmp_path)), tmp_path / "small.gguf", Settings(), options=RTN)
    with pytest.raises(OptionError, match="is quantized"):
        verify(tmp_path / "small.gguf", tmp_path)


def test_a_missing_torch_names_the_install_command(tmp_path, monkeypatch):
    path = convert(tiny_checkpoint(tmp_path))
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(CheckpointError, match="pip install torch"):
        verify(path, tmp_path)


def test_ids_are_compared_with_tokenizer_json_and_not_with_what_the_class_makes_of_it(tmp_path):
    def publish(pre_tokenizer):
        backend = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        backend.pre_tokenizer = pre_tokenizer
        backend.save(str(tmp_path / "tokenizer.json"))

    settings = tiny_checkpoint(tmp_path) / "tokenizer_config.json"
    settings.write_text(json.dumps(json.loads(settings.read_text()) | {"tokenizer_class": "GPT2Tokenizer"}))
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    publish(words)
    path = convert(tmp_path)
    assert verify(path, tmp_path).ok
    publish(pre_tokenizers.Sequence([pre_tokenizers.Split(" ", "isolated"), words]))
    assert "Token ids" in mismatches(verify(path, tmp_path))


def test_weights_that_transformers_does_not_find_are_not_called_a_mismatch(tmp_path):
    weights = tiny_checkpoint(tmp_path) / "model.safetensors"
    save_file({f"_orig_mod.{name}": values for name, values in load_file(weights).items()}, weights)
    with pytest.raises(CheckpointError, match=r"transformers finds no .* nothing was verified"):
        verify(convert(tmp_path), tmp_path)
