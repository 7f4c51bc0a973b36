import json
import re
import shutil
import sys
from types import SimpleNamespace

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, normalizers

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.convert.verification.verify import verify
from nspeed.errors import CheckpointError, OptionError
from support.commands import ns, ns_ok
from support.conversion import TOKENS, edited_tensors, read_all
from support.hub import mock_hub
from support.models.checkpoints import CHAT_TEMPLATE, VOCAB_SIZE, reference_model, tiny_checkpoint
from support.models.family_cases import all_cases

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

TIED = {"tie_word_embeddings": True}
WEIGHTS = "adapter_model.safetensors"


@torch.no_grad()
def train(base, folder, *, rows=None, safe_serialization=True, **settings):
    """Save an adapter whose every trainable value has moved, and return the model with it."""
    torch.manual_seed(0)
    model = reference_model(base)
    if rows:
        model.resize_token_embeddings(rows, mean_resizing=False)
    settings = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings
    adapted = peft.get_peft_model(model, peft.LoraConfig(**settings)).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter += 0.1 * torch.randn_like(parameter)
    adapted.save_pretrained(folder, safe_serialization=safe_serialization)
    return adapted


@torch.no_grad()
def assert_runs_like(path, reference):
    with nspeed.load(path, threads=1) as model:
        expected = reference(torch.tensor([TOKENS])).logits[0]
        np.testing.assert_allclose(model.logits(TOKENS), expected, rtol=0, atol=1e-4)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    base, adapter = tiny_checkpoint(tmp_path_factory.mktemp("base")), tmp_path_factory.mktemp("adapter")
    return SimpleNamespace(base=base, adapter=adapter, model=train(base, adapter))


@pytest.fixture
def adapter(trained, tmp_path):
    return shutil.copytree(trained.adapter, tmp_path / "tuned")


@pytest.mark.parametrize(
    ("model_type", "config", "settings"),
    [
        ("llama", {}, {}),
        ("llama", {}, {"use_rslora": True, "safe_serialization": False}),
        ("llama", {}, {"rank_pattern": {"q_proj": 2, r"1\.mlp\..*": 7}, "alpha_pattern": {"^model.layers.0.*": 1}}),
        ("llama", {}, {"target_modules": ["embed_tokens", "lm_head", "k_proj"]}),
        ("llama", {}, {"target_modules": ["embed_tokens", "q_proj", "down_proj"], "use_dora": True}),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head", "input_layernorm"]}),
        ("llama", TIED, {"modules_to_save": ["lm_head"]}),
        ("llama", {}, {"modules_to_save": ["embed_tokens", "lm_head"], "rows": VOCAB_SIZE + 5}),
        ("llama", TIED, {"rows": VOCAB_SIZE + 5}),
        ("llama", TIED, {"trainable_token_indices": [TOKENS[3], TOKENS[0]]}),
        ("llama", {"attention_bias": True, "mlp_bias": True}, {"lora_bias": True}),
        ("gpt2", {}, {"fan_in_fan_out": True, "bias": "all"}),
        ("gpt2", {}, {"use_dora": True}),
        ("gpt_neox", {}, {"bias": "lora_only", "layers_to_transform": [1], "target_modules": ["query_key_value"]}),
    ],
    ids=str,
)
def test_the_weights_are_those_that_peft_merges(tmp_path, model_type, config, settings):
    base = tiny_checkpoint(tmp_path / "base", model_type, **config)
    merged = shutil.copytree(base, tmp_path / "merged")
    train(base, tmp_path / "adapter", **settings).merge_and_unload().save_pretrained(merged)
    ours, theirs = read_all(open_checkpoint(base, lora=tmp_path / "adapter")), read_all(open_checkpoint(merged))
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=0, atol=2e-6, err_msg=name)


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "rows": VOCAB_SIZE + 5},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ],
    ids=str,
)
def test_a_tied_model_computes_what_it_did_in_training(tmp_path, settings):
    base, adapter = tiny_checkpoint(tmp_path / "base", **TIED), tmp_path / "adapter"
    reference = train(base, adapter, **settings)
    path = nspeed.convert_model(base, tmp_path / "model.gguf", lora=adapter)
    assert_runs_like(path, reference)
    verification = verify(path, base, lora=adapter)
    assert verification.ok, verification.lines()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mixtral", {}),
        ("deepseek_v3-joint", {}),
        ("qwen2_moe", {"target_modules": [], "target_parameters": ["experts.down_proj"], "use_rslora": True}),
        (
            "granitemoe",
            {"target_parameters": ["gate_up_proj", "router.weight"], "alpha_pattern": {"router.weight": 20}},
        ),
    ],
)
def test_fused_experts_are_merged_however_the_checkpoint_stores_them(tmp_path, monkeypatch, name, settings):
    (base := tmp_path / "base").mkdir()
    next(case for case in all_cases() if case.name == name).prepare(base)
    reference = train(base, tmp_path / "adapter", **settings)
    monkeypatch.setattr("nspeed.formats.source.BLOCK_VALUES", 1500)
    assert_runs_like(nspeed.convert_model(base, tmp_path / "model.gguf", lora=tmp_path / "adapter"), reference)


def test_the_checkpoint_may_lack_the_prefix_that_the_adapter_has(tmp_path):
    base = tiny_checkpoint(tmp_path / "base", "gpt2")
    reference = train(base, tmp_path / "adapter")
    with edited_tensors(base) as tensors:
        for name in list(tensors):
            tensors[name.removeprefix("transformer.")] = tensors.pop(name)
    assert_runs_like(nspeed.convert_model(base, tmp_path / "model.gguf", lora=tmp_path / "adapter"), reference)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_blocks_of_rows_join_to_the_whole(tmp_path, monkeypatch, model_type):
    base = tiny_checkpoint(tmp_path / "base", model_type)
    train(base, tmp_path / "adapter", use_dora=True, trainable_token_indices=[5, 200])
    whole = read_all(open_checkpoint(base, lora=tmp_path / "adapter"))
    monkeypatch.setattr("nspeed.formats.source.BLOCK_VALUES", 1500)
    for name, tensor in open_checkpoint(base, lora=tmp_path / "adapter").tensors.items():
        joined = np.concatenate([tensor.rows(*block) for block in tensor.blocks()])
        np.testing.assert_allclose(joined, whole[name], rtol=0, atol=1e-6)


def test_the_command_verifies_and_names_the_file_after_both(trained, adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "Logits: ok" in ns_ok("convert", trained.base, "--lora", adapter, "--verify", "--outtype", "bf16").stdout
    assert not verify(tmp_path / f"{trained.base.name}-tuned-bf16.gguf", trained.base).ok


def test_verifying_without_peft_says_what_to_install(trained, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    result = ns("convert", trained.base, "--lora", trained.adapter, "--verify", "--outfile", tmp_path / "model.gguf")
    assert (result.exit_code, "pip install peft" in result.stderr) == (1, True)


def test_a_tokenizer_beside_the_adapter_replaces_that_of_the_base(trained, adapter, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.base, eos_token="<|im_end|>")
    tokenizer.chat_template = "{{ messages[0].content }}?"
    tokenizer.save_pretrained(adapter)
    with nspeed.load(nspeed.convert_model(trained.base, tmp_path / "model.gguf", lora=adapter)) as model:
        assert model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}]) == tokenizer.encode("Hi?")
        assert model.tokenizer.eos_token_ids == (0, tokenizer.eos_token_id)


@pytest.mark.parametrize("name", ["chat_template.jinja", "chat_template.json", "tokenizer_config.json"])
def test_a_template_beside_the_adapter_needs_no_vocabulary(trained, adapter, tmp_path, name):
    template = "{{ messages[0].content }}?"
    (adapter / name).write_text(template if name.endswith("jinja") else json.dumps({"chat_template": template}))
    (adapter / "generation_config.json").write_text('{"eos_token_id": [7]}')
    expected = transformers.AutoTokenizer.from_pretrained(trained.base).encode("Hi?")
    with nspeed.load(nspeed.convert_model(trained.base, tmp_path / "model.gguf", lora=adapter)) as model:
        assert model.tokenizer.encode_chat([{"role": "user", "content": "Hi"}]) == expected
        assert 7 in model.tokenizer.eos_token_ids


def test_a_tool_template_beside_the_adapter_joins_the_default_one(trained, adapter):
    (adapter / "additional_chat_templates").mkdir()
    (adapter / "additional_chat_templates/tool_use.jinja").write_text("{{ tools }}")
    metadata = open_checkpoint(trained.base, lora=adapter).metadata
    assert metadata["tokenizer.chat_template.tool_use"] == "{{ tools }}"
    assert metadata["tokenizer.chat_template"] == CHAT_TEMPLATE


def test_a_lone_tokenizer_json_beside_the_adapter_is_used(trained, adapter, tmp_path):
    tokenizer = Tokenizer.from_file(str(trained.base / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(adapter / "tokenizer.json"))
    with nspeed.load(nspeed.convert_model(trained.base, tmp_path / "model.gguf", lora=adapter)) as model:
        assert model.tokenizer.encode("HELLO") == tokenizer.encode("hello").ids
        assert model.tokenizer.chat_template == CHAT_TEMPLATE


@pytest.mark.parametrize("name", ["generation_config.json", "tokenizer.json"])
def test_a_damaged_file_is_blamed_where_it_lies(trained, adapter, tmp_path, name):
    base = shutil.copytree(trained.base, tmp_path / "base")
    (adapter / "chat_template.jinja").write_text("{{ messages }}")
    for folder in (base, adapter):
        (folder / name).write_text("{")
        with pytest.raises(CheckpointError, match=re.escape(f"{folder / name} is not valid JSON")):
            open_checkpoint(base, lora=adapter)


def test_an_adapter_beside_the_weights_is_merged_only_when_asked(trained, tmp_path):
    both = shutil.copytree(trained.adapter, shutil.copytree(trained.base, tmp_path / "both"), dirs_exist_ok=True)
    for lora in (None, trained.adapter):
        with pytest.raises(CheckpointError, match=r"--lora .*both.*move the adapter_\* files"):
            open_checkpoint(both, lora=lora)
    path = nspeed.convert_model(both, tmp_path / "model.gguf", lora=both)
    assert_runs_like(path, reference_model(both))
    assert verify(path, both, lora=both).ok
    (both / WEIGHTS).unlink()
    assert_runs_like(nspeed.convert_model(both, path), reference_model(trained.base))


def test_an_adapter_with_its_bases_config_is_not_taken_for_a_model(trained, adapter):
    shutil.copy(trained.base / "config.json", adapter)
    with pytest.raises(CheckpointError, match="is an adapter, not a whole model"):
        open_checkpoint(adapter)


def test_an_adapter_in_two_formats_must_be_one_adapter(trained, adapter):
    tensors = load_file(adapter / WEIGHTS)
    torch.save(tensors, adapter / "adapter_model.bin")
    open_checkpoint(trained.base, lora=adapter)
    torch.save({name: -tensor for name, tensor in tensors.items()}, adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match=r"two sets of weights: .* and adapter_model\.bin"):
        open_checkpoint(trained.base, lora=adapter)


def test_an_adapter_from_a_wrapped_model_merges(trained, tmp_path):
    adapter = tmp_path / "adapter"
    reference = train(trained.base, adapter, alpha_pattern={"layers.0.mlp.up_proj": 20})
    tensors = {
        "_orig_mod." + name.replace(".mlp.", "._checkpoint_wrapped_module.mlp."): tensor.clone()
        for name, tensor in load_file(adapter / WEIGHTS).items()
    }
    save_file(tensors | {"base_model.model.v_head.summary.weight": torch.ones(1, 64)}, adapter / WEIGHTS)
    config = adapter / "adapter_config.json"
    config.write_text(config.read_text().replace("layers.0.mlp", "layers.0._checkpoint_wrapped_module.mlp"))
    assert_runs_like(nspeed.convert_model(trained.base, tmp_path / "model.gguf", lora=adapter), reference)


def test_a_state_dict_with_its_adapter_unmerged_is_refused_as_such(trained, tmp_path):
    folder = shutil.copytree(trained.base, tmp_path / "whole")
    save_file(trained.model.state_dict(), folder / "model.safetensors")
    with pytest.raises(CheckpointError, match=r"model\.safetensors was saved with its LoRA adapter unmerged"):
        open_checkpoint(folder)


def test_a_hub_adapter_comes_in_one_format_and_whole(trained, adapter, tmp_path, monkeypatch):
    for name in ("adapter_model.bin", "optimizer.pt", "chat_template.jinja"):
        (adapter / name).write_text("x")
    with mock_hub(tmp_path, monkeypatch) as hub:
        hub.publish("owner/tuned", adapter)
        assert_runs_like(nspeed.convert_model(trained.base, "model.gguf", lora="owner/tuned"), trained.model)
        assert hub.fetched == {"adapter_config.json", WEIGHTS, "chat_template.jinja"}
        hub.online = False
        assert open_checkpoint(trained.base, lora="owner/tuned").metadata["tokenizer.chat_template"] == "x"
        next(tmp_path.glob("hub-cache/*/snapshots/*/chat_template.jinja")).unlink()
        with pytest.raises(CheckpointError, match=r"incomplete.* lacks chat_template\.jinja"):
            open_checkpoint(trained.base, lora="owner/tuned")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"peft_type": "IA3"}, "merges only LORA"),
        ({"init_lora_weights": "pissa"}, "altered base weights"),
        ({"alora_invocation_tokens": [1]}, "alora_invocation_tokens"),
        ({"r": 8}, r"has shape \[4, \d+\], but"),
        ({"lora_alpha": "big"}, "it must be a number"),
        ({"rank_pattern": {"(": 2}}, "not a regular expression"),
        ({"use_dora": True}, "calls for lora_A, lora_B, lora_magnitude_vector"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed_is_refused(trained, adapter, settings, message):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(CheckpointError, match=message):
        open_checkpoint(trained.base, lora=adapter)


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: name.replace("layers.1", "layers.2"), r"model\.layers\.2\..*no such tensor"),
        (lambda name: name.replace("1.mlp.up_proj.lora_B", "1.mlp.up_proj.lora_E"), "no such tensor"),
        (lambda name: name.replace("up_proj.lora_B", "up_proj.lora_embedding_B"), "its config calls for"),
        (lambda name: name.replace("mlp.up_proj", "input_layernorm"), "not a matrix"),
    ],
)
def test_a_tensor_that_matches_nothing_stops_the_conversion(trained, adapter, tmp_path, rename, message):
    tensors = {rename(name): tensor.clone() for name, tensor in load_file(adapter / WEIGHTS).items()}
    save_file(tensors, adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match=message):
        nspeed.convert_model(trained.base, tmp_path / "model.gguf", lora=adapter)
    assert not (tmp_path / "model.gguf").exists()


def test_what_is_not_an_adapter_is_named(trained, adapter, tmp_path):
    def convert(lora, outfile=tmp_path / "model.gguf"):
        nspeed.convert_model(trained.base, outfile, lora=lora)

    with pytest.raises(OptionError, match="folder or a hub id"):
        convert(3)
    with pytest.raises(CheckpointError, match=r"has no adapter_config\.json"):
        convert(trained.base)
    with pytest.raises(CheckpointError, match="is not a folder"):
        convert(adapter / WEIGHTS)
    with pytest.raises(nspeed.Error, match="would overwrite the input"):
        convert(adapter, adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match="Give it to --lora"):
        open_checkpoint(adapter)
    save_file({}, adapter / WEIGHTS)
    with pytest.raises(CheckpointError, match="holds no tensors"):
        convert(adapter)
    (adapter / WEIGHTS).unlink()
    with pytest.raises(CheckpointError, match="has neither"):
        convert(adapter)
