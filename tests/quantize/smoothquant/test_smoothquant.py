"""SmoothQuant and the activation modes, through whole models. The oracle is the float model."""

import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import nspeed
from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import ModelSource, Tensor
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.calibration.session import FloatModel
from nspeed.quantize.recipe import Choice
from nspeed.quantize.smoothquant.method import Smoother
from support.commands import assert_refused, ns_ok
from support.conversion import edited_tensors
from support.graphs import interpret
from support.models.checkpoints import TRAINING_TEXT, reference_model, tiny_checkpoint

TOKENS = np.random.default_rng(0).integers(8, 256, 48).tolist()
TEXT = {"calib": "text.txt", "calib_iters": 3, "calib_len": 48}
INT8 = Tiled("int8", 8, 0, bias=128)


def with_outliers(tensors):
    """The same function, in which a few channels after each norm are 40 times larger."""
    readers = {"input_layernorm": ("q_proj", "k_proj", "v_proj"), "post_attention_layernorm": ("gate_proj", "up_proj")}
    for name, values in tensors.items():
        for norm, linears in readers.items():
            if name.endswith(f"{norm}.weight"):
                values[::16] *= 40
            elif name.endswith(tuple(f"{linear}.weight" for linear in linears)):
                values[:, ::16] /= 40


@pytest.fixture(scope="module")
def f32(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"))
    with edited_tensors(folder) as tensors:
        with_outliers(tensors)
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture(autouse=True)
def in_folder_with_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(TRAINING_TEXT.split(), 400)))


def smoothed(model, name=None, **options):
    text = {} if "act_scales" in options else TEXT
    return nspeed.quantize_model(model, name, method="smoothquant", threads=1, **text | options)


def error(path, reference):
    with nspeed.load(reference, threads=1) as exact, nspeed.load(path, threads=1) as rounded:
        expected = exact.logits(TOKENS)
        return np.linalg.norm(rounded.logits(TOKENS) - expected) / np.linalg.norm(expected)


def alphas(recipe):
    return {
        name: entry["alpha"] for name, entry in json.loads(recipe.read_text())["tensors"].items() if "alpha" in entry
    }


@pytest.mark.parametrize("mode", ["per_tensor", "static_sym"])
def test_smoothing_beats_plain_int8(f32, mode):
    text = TEXT if "static" in mode else {}
    plain = nspeed.quantize_model(f32, weight_dtype="int8", act_quant_mode=mode.upper(), threads=1, **text)
    smooth = smoothed(f32, act_quant_mode=mode)
    assert smooth.name == f"f32-int8-pc-act_{mode}-smoothquant.gguf"
    assert error(smooth, f32) < 0.6 * error(plain, f32)
    with ModelFile(smooth) as file:
        assert {name for name, one in file.weights.items() if one.transform} == {
            f"blk.{n}.attn_output.weight" for n in (0, 1)
        }
        assert file.weights["blk.1.ffn_up.weight"].format.activations == mode
        assert file.weights["token_embd.weight"].format.activations == INT8.activations


@pytest.mark.parametrize("blockwise", [False, True])
def test_auto_leaves_a_bad_start_and_a_recipe_repeats_it(f32, tmp_path, blockwise):
    # At 1, every channel fills the static range, and new text is cut off wherever it goes further.
    search = {"alpha": "auto", "init_alpha": 1, "alpha_step": 0.25, "enable_blockwise_loss": blockwise}
    auto = smoothed(f32, "auto.gguf", act_quant_mode="static", save_recipe="r.json", **search)
    assert np.mean(list(alphas(tmp_path / "r.json").values())) < 0.7
    assert error(auto, f32) < error(smoothed(f32, act_quant_mode="static", alpha=1), f32)
    assert nspeed.quantize_model(f32, recipe="r.json", threads=1).read_bytes() == auto.read_bytes()


def test_the_criterion_joins_the_alphas_of_one_input_within_the_range(f32, tmp_path):
    found = []
    for criterion in ("min", "mean", "max"):
        search = {"alpha_min": 0.4, "alpha_max": 0.6, "alpha_step": 0.04, "shared_criterion": criterion}
        smoothed(f32, alpha="auto", act_quant_mode="per_tensor", save_recipe="r.json", **search)
        found.append(list(alphas(tmp_path / "r.json").values()))
    least, mean, most = np.array(found)
    assert ((least >= 0.4) & (least <= mean) & (mean <= most) & (most <= 0.6)).all()
    assert (least < mean).any()
    assert (mean < most).any()


def test_folding_alone_adds_no_transform(f32):
    with ModelFile(smoothed(f32, folding=True)) as file:
        assert not any(weight.transform for weight in file.weights.values())


def test_every_fold_keeps_the_function():
    g = ir.Builder()
    x = g.embed(g.tokens, "table")
    q, k, v = g.split(g.linear(g.layer_norm(x, "n1", "n1.b", eps=1e-5), "qkv", "qkv.b"), [16] * 3)
    x = x + g.linear(g.attention(q, k, v, heads=2, kv_heads=2, scale=0.3), "o")
    x = g.rms_norm(x, "post", eps=1e-5)  # The residual reads it too.
    x = x + g.linear(g.activation(g.linear(x, "fc1", "fc1.b"), "relu"), "fc2")
    gate, up = g.split(g.linear(g.rms_norm(x, "twice", eps=1e-5), "both"), [16, 16])
    x = x + g.linear(g.activation(gate, "silu") * up, "last")
    roles = {role: role for role in ("router", "gate", "up", "down")}
    x = x + g.experts(g.rms_norm(x, "n2", eps=1e-5), roles, activation="silu", used=2, normalize=True)
    graph = g.decoder(g.linear(g.rms_norm(x, "twice", eps=1e-5), "table"), 64)
    matrices = {"qkv": (48, 16), "both": (32, 16), **dict.fromkeys(["o", "fc1", "fc2", "last"], (16, 16))}
    matrices |= dict.fromkeys(["gate", "up", "down"], (3, 16, 16))
    shapes = dict.fromkeys(["n1", "n1.b", "post", "fc1.b", "twice", "n2"], (16,))
    shapes |= {**matrices, "table": (256, 16), "router": (3, 16), "qkv.b": (48,)}
    rng = np.random.default_rng(0)
    values = {name: rng.normal(0, 0.4, shape).astype(np.float32) for name, shape in shapes.items()}
    tensors = {name: Tensor(x.shape, lambda start, stop, x=x: x[start:stop]) for name, x in values.items()}
    smoother = Smoother(
        FloatModel(ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, tensors)),
        dict.fromkeys(matrices, Choice(replace(INT8, group=16), alpha=0.5)),
    )
    smoother.supply({name: rng.uniform(0.3, 3, 16) for name in matrices}, "scales")
    result = smoother.smoothed().tensors
    assert {name for name in matrices if result[name].transform} == {"fc1", "both", "down"}
    expected, found = (
        interpret(graph, {name: one.read() for name, one in some.items()}, TOKENS) for some in (tensors, result)
    )
    assert np.median(np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)) < 0.02


def test_scales_that_torch_measured_serve_in_every_kind_of_file(f32, tmp_path):
    model, peaks = reference_model(f32.parent), {}
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(lambda _, x, name=name: peaks.update({name: x[0].abs().amax((0, 1))}))
    with torch.no_grad():
        model(torch.tensor([TOKENS]))
    arrays = {name: values.numpy() for name, values in peaks.items()}
    torch.save(peaks, "s.pt")
    np.savez("s.npz", **arrays)
    safetensors.numpy.save_file(arrays, "s.safetensors")
    names = {
        "self_attn.k_proj": "attn_q",
        "self_attn.o_proj": "attn_output",
        "mlp.up_proj": "ffn_up",
        "mlp.down_proj": "ffn_down",
    }
    with (tmp_path / "s.json").open("w") as file:
        json.dump(
            {
                f"blk.{n}.{new}.weight": arrays[f"model.layers.{n}.{old}"].tolist()
                for n in (0, 1)
                for old, new in names.items()
            },
            file,
        )
    paths = [
        smoothed(f32, f"{kind}.gguf", act_scales=f"s.{kind}", act_quant_mode="static")
        for kind in ("pt", "npz", "safetensors", "json")
    ]
    assert len({path.read_bytes() for path in paths}) == 1
    assert error(paths[0], f32) < 0.6 * error(
        nspeed.quantize_model(f32, weight_dtype="int8", act_quant_mode="per_tensor"), f32
    )


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ({"blk.0.attn_q": [1, 2]}, "another model"),
        ({"blk.0.attn_q": [-1] * 64}, "negative"),
        ({"blk.0.attn_q": [None] * 64}, "missing number"),
        ({"blk.0.attn_q": "many"}, "lists of numbers"),
        ({"nothing": [1]}, "names no layer"),
    ],
)
def test_bad_scales_are_refused(f32, tmp_path, content, words):
    (tmp_path / "s.json").write_text(json.dumps(content))
    assert_refused(["quantize", f32, "--method", "smoothquant", "--act_scales", "s.json"], 1, "s.json", words)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--act_quant_mode PER_ROW", "act_quant_mode"),
        ("--act_quant_mode PER_TENSOR --compute_dtype fp32", "int8 activations"),
        ("--act_quant_mode PER_BATCH_IC_BLOCK_SYM --precision q8_0", "llama.cpp"),
        ("--act_quant_mode PER_TENSOR --method best", "act_quant_mode"),
        ("--act_quant_mode STATIC --method gptq", "Static"),
        ("--method smoothquant --weight_dtype fp8", "int8 activations"),
        ("--method smoothquant --use_ggml", "llama.cpp"),
        ("--method smoothquant --alpha 1.5", "from 0 to 1"),
        ("--method smoothquant --alpha nan", "from 0 to 1"),
        ("--method smoothquant --alpha_step 0.2", "auto"),
        ("--method smoothquant --alpha auto --alpha_step 0", "from 0.01 to 1"),
        ("--method smoothquant --alpha auto --alpha_min 0.6 --init_alpha 0.5", "outside"),
        ("--method smoothquant --damp 0.1", "damp"),
        ("--alpha 0.5", "smoothquant"),
    ],
)
def test_flags_that_cannot_apply_are_refused(f32, flags, words):
    assert_refused(["quantize", f32, *flags.split()], 2, words)


def test_one_repeated_token_gives_a_finite_model(f32, tmp_path):
    (tmp_path / "text.txt").write_text("a" * 200)
    flags = "--method smoothquant --alpha auto --alpha_step 0.5 --act_quant_mode STATIC --calib text.txt --calib_len 32"
    ns_ok("quantize", f32, "--out_file", "m.gguf", "--nthread", 1, *flags.split())
    assert np.isfinite(error("m.gguf", f32))


def test_the_usual_mode_by_name_changes_no_byte(f32):
    named = nspeed.quantize_model(f32, "named.gguf", act_quant_mode="PER_BATCH_IC_BLOCK_SYM", method="rtn")
    assert named.read_bytes() == nspeed.quantize_model(f32, method="rtn").read_bytes()


def test_a_request_never_reuses_what_anothers_scales_gave(f32):
    path = nspeed.quantize_model(f32, weight_dtype="int8", act_quant_mode="per_tensor")
    with nspeed.load(path, threads=1) as used, nspeed.load(path, threads=1) as fresh:
        used.generate(TOKENS, max_new_tokens=1)
        found, expected = (one.generate(TOKENS[:40], max_new_tokens=24).token_ids for one in (used, fresh))
    assert found == expected
