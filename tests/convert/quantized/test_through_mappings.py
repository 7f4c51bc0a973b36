"""Codes follow each family's row orders, splits, joins and stacks, and the file runs as its decoded weights do."""

import re
import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.formats.save import QuantizedTensor
from support.conversion import TOKENS, edited_tensors, read_all
from support.models.checkpoints import reference_logits, tiny_checkpoint
from support.models.family_cases import all_cases
from support.weights.packing import awq_layer, file_weights, gptq_layer, gptq_settings, replace_layers

CASES = {case.model_type: case for case in reversed(all_cases())}
# One for each way of moving rows. The others would take too long together.
QUICK = ("baichuan", "deepseek_v2", "falcon", "gpt2", "mixtral", "t5", "yuan")
# These take in the scale that follows them.
FOLDED = {"maira2": r"^v\..*(attn_out|ffn_down)", "phi4mm": r"^lora\..*_b\."}


def quantize_layers(folder, make, settings, pattern=r"\.\d+\.(?!.*(relative_attention|embed|wte))"):
    """Quantize the matrices whose names match. Returns a copy that holds their decoded weights."""
    floats, layers = shutil.copytree(folder, folder.with_name("floats")), {}
    is_turned = '"model_type": "gpt2"' in (folder / "config.json").read_text()
    with edited_tensors(floats) as tensors:
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and name.endswith(".weight") and re.search(pattern, name):
                layers[name.removesuffix(".weight")], weights = make(name, (tensor.T if is_turned else tensor).shape)
                tensors[name] = torch.from_numpy(np.ascontiguousarray(weights.T if is_turned else weights))
    replace_layers(folder, layers, settings)
    return floats


def assert_runs_as(folder, expected):
    path = nspeed.convert_model(folder, folder / "exact.gguf", compute_dtype="fp32")
    with nspeed.load(path, threads=1, memory_dtype="f32") as model:
        np.testing.assert_allclose(model.logits(TOKENS), expected, rtol=0, atol=2e-4)


def prepared(tmp_path, model_type):
    case, folder = CASES[model_type], tmp_path / "tiny"
    folder.mkdir()
    case.write(folder) if case.write else tiny_checkpoint(folder, model_type, **case.config)
    return folder


@pytest.mark.parametrize(
    "model_type", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in sorted(CASES)]
)
def test_every_family_keeps_its_codes(tmp_path, caplog, model_type):
    folder, rng = prepared(tmp_path, model_type), np.random.default_rng(0)
    if CASES[model_type].publish:
        CASES[model_type].publish(folder)

    def make(name, shape):  # Layers that share an input share its order, and here each expert does too.
        return gptq_layer(shape, _SharedOrder(rng), act_order=True)

    floats = quantize_layers(folder, make, gptq_settings())
    values, formats = file_weights(nspeed.convert_model(folder, tmp_path / "imported.gguf"))
    expected = read_all(open_checkpoint(floats))
    assert values.keys() == expected.keys()
    for name, matrix in expected.items():
        np.testing.assert_array_equal(values[name], matrix, err_msg=name)
    in_blocks = {name for name, matrix in values.items() if "blk." in name and matrix.ndim > 1}
    assert formats
    decoded = FOLDED.get(model_type, "attn_k_b")
    floats_anyway = f"{decoded}|gate_inp|conv|ssm_(a|d$|norm)|rel_b|_exps|eh_proj"
    if model_type == "phi4_multimodal":  # Its adapters have folders of their own, which were not quantized.
        floats_anyway += "|^lora"
    assert not sorted(name for name in in_blocks - formats.keys() if not re.search(floats_anyway, name))
    notes = [note for note in caplog.messages if "cannot be kept" in note and "routers" not in note]
    assert len(notes) == any(re.search(decoded, name) for name in in_blocks)


class _SharedOrder:
    def __init__(self, rng):
        self.uniform, self.integers = rng.uniform, rng.integers

    def permutation(self, count):
        return np.random.default_rng(count).permutation(count)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bits", [2, 3, 4, 8])
def test_gptq_zero_points_and_activation_order(llama, caplog, bits, version):
    """Zero points at both ends of their range, a shuffled g_idx, and a short last group in the MLP."""
    rng = np.random.default_rng(bits)
    options = {"bits": bits, "group": 64 if bits == 3 else 16, "version": version}
    floats = quantize_layers(
        llama, lambda name, shape: gptq_layer(shape, rng, act_order=True, **options), gptq_settings(**options)
    )
    expected = reference_logits(floats, TOKENS)
    assert_runs_as(llama, expected)
    assert ("zero points of 0" in caplog.text) == (version == 1)
    with nspeed.load(llama, threads=1) as model:  # Through the cache, and on the int8 kernels.
        assert 1e-4 < np.linalg.norm(model.logits(TOKENS) - expected) / np.linalg.norm(expected) < 0.08
    assert "unquantized" not in caplog.text


@pytest.mark.parametrize("model_type", ["mixtral", "deepseek_v2"])
def test_stacks_run_with_an_activation_order(tmp_path, model_type):
    folder, rng = prepared(tmp_path, model_type), _SharedOrder(np.random.default_rng(0))
    floats = quantize_layers(folder, lambda name, shape: gptq_layer(shape, rng, act_order=True), gptq_settings())
    assert_runs_as(folder, reference_logits(floats, TOKENS))


@pytest.mark.parametrize("act_order", [False, True])
def test_a_layer_whose_inputs_are_reordered_keeps_its_codes(tmp_path, act_order):
    folder, rng = prepared(tmp_path, "qwen3_5"), np.random.default_rng(0)
    floats = quantize_layers(
        folder, lambda name, shape: gptq_layer(shape, rng, act_order=act_order), gptq_settings(), "out_proj"
    )
    assert_runs_as(folder, reference_logits(floats, TOKENS))
    assert "blk.0.ssm_out.weight" in file_weights(folder / "exact.gguf")[1]


def test_experts_with_their_own_orders_are_decoded_with_a_warning(tmp_path, caplog):
    folder, rng = prepared(tmp_path, "mixtral"), np.random.default_rng(0)
    floats = quantize_layers(
        folder, lambda name, shape: gptq_layer(shape, rng, act_order=True), gptq_settings(), "experts|_proj"
    )
    assert_runs_as(folder, reference_logits(floats, TOKENS))
    assert re.search(r"codes of blk.0.ffn_gate_exps.weight and \d+ more cannot be kept.*own way", caplog.text)


def test_experts_of_several_widths_and_groups_share_a_format(tmp_path):
    folder, rng = prepared(tmp_path, "mixtral"), np.random.default_rng(0)

    def make(name, shape):
        return gptq_layer(shape, rng, **({"bits": 8, "group": 32} if "experts.1." in name else {"symmetric": True}))

    settings = gptq_settings(dynamic={r"+:.*experts\.1\..*": {"bits": 8, "group_size": 32}, "-:.*gate$": {}})
    floats = quantize_layers(folder, make, settings, "experts|_proj")
    assert_runs_as(folder, reference_logits(floats, TOKENS))
    formats = file_weights(folder / "exact.gguf")[1]
    assert formats["blk.0.ffn_up_exps.weight"].label == "int8 g16 asym"
    assert formats["blk.0.attn_q.weight"].label == "int4 g16 sym"


@pytest.mark.parametrize(("group", "label"), [(48, "int4 g16 asym"), (8, None)])
def test_groups_that_files_lack_are_split_or_decoded(llama, caplog, group, label):
    rng = np.random.default_rng(0)
    floats = quantize_layers(llama, lambda name, shape: gptq_layer(shape, rng, group=group), gptq_settings(group=group))
    values, formats = file_weights(nspeed.convert_model(llama))
    np.testing.assert_equal(values, read_all(open_checkpoint(floats)))
    assert {form.label for form in formats.values()} == ({label} if label else set())
    assert ("not multiples of 16" in caplog.text) == (label is None)


def test_awq_scales_after_an_activation_apply_to_the_next_layer(tmp_path):
    folder, rng = tiny_checkpoint(tmp_path / "tiny", "gpt_neox"), np.random.default_rng(0)
    settings = {"quant_method": "awq", "bits": 4, "group_size": 16}
    floats = quantize_layers(folder, lambda name, shape: awq_layer(shape, rng), settings)
    divisors = torch.linspace(0.5, 3, 96)
    with edited_tensors(folder) as tensors:
        tensors["gpt_neox.layers.1.mlp.act.scales"] = divisors
    with edited_tensors(floats) as tensors:
        tensors["gpt_neox.layers.1.mlp.dense_4h_to_h.weight"] /= divisors
    assert_runs_as(folder, reference_logits(floats, TOKENS))
    assert "blk.1.ffn_down.weight" in file_weights(folder / "exact.gguf")[1]


def test_any_run_of_a_stack_gives_its_rows(tmp_path):
    folder, rng = prepared(tmp_path, "mixtral"), np.random.default_rng(0)
    floats = quantize_layers(folder, lambda name, shape: gptq_layer(shape, rng), gptq_settings(), "experts")
    stack = open_checkpoint(folder, allow_quantized=True).tensors["blk.0.ffn_up_exps.weight"]
    saved = load_file(floats / "model.safetensors")
    expected = np.concatenate([saved[name] for name in sorted(saved) if re.search(r"layers\.0\..*\.w3\.", name)])
    assert isinstance(stack, QuantizedTensor)
    each = stack.shape[1]
    for start, stop in ((0, each), (each, each + 1), (each - 1, 2 * each + 3), (5, len(expected))):
        np.testing.assert_array_equal(stack.matrix().rows(start, stop), expected[start:stop])
