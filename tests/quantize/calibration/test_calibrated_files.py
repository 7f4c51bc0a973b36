"""Whole models through the calibrated methods. The oracle is the float model's distribution on other text."""

import json
import subprocess
import sys

import numpy as np
import pytest

import nspeed
from nspeed.formats.gguf import tokenizer_keys
from nspeed.formats.model_file import ModelFile
from support.commands import assert_refused, ns_ok
from support.conversion import edited_tensors
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint
from support.models.speech import tiny_whisper
from support.weights.foreign_files import foreign_file
from support.weights.quantizing import stored_tensors, stored_types

SMALL = {"calib_iters": 12, "calib_len": 64, "threads": 1}
FLAGS = ("--calib_iters", 4, "--calib_len", 32, "--nthread", 1)


def prose(seed, words):
    return " ".join(np.random.default_rng(seed).choice(TRAINING_TEXT.split(), words))


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text(prose(0, 2000))
    return path


@pytest.fixture(scope="module")
def f32(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=192)
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def divergence(path, reference):
    with nspeed.load(reference, threads=1) as exact, nspeed.load(path, threads=1) as rounded:
        ids = exact.tokenizer.encode(prose(1, 300))[:256]
        both = [model.logits(ids).astype(np.float64) for model in (exact, rounded)]
    expected, found = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in both)
    return float((np.exp(expected) * (expected - found)).sum(axis=1).mean())


def formats_by_name(path):
    with ModelFile(path) as file:
        return {name: weight.format for name, weight in file.weights.items()}


def tensor_bytes(path):
    return {name: tensor.n_bytes for name, tensor in stored_tensors(path).items()}


def test_each_method_loses_less_than_the_last_in_no_more_bytes(f32, text):
    plain = nspeed.quantize_model(f32, method="rtn", threads=1)
    gptq, best = (nspeed.quantize_model(f32, method=method, calib=text, **SMALL) for method in ("gptq", "best"))
    assert (gptq.name, best.name) == ("f32-int4-g128-gptq.gguf", "f32-int4-g128-best.gguf")
    assert best.stat().st_size <= plain.stat().st_size
    assert tensor_bytes(gptq) == tensor_bytes(plain)
    assert divergence(best, f32) < divergence(gptq, f32) < 0.8 * divergence(plain, f32)


@pytest.mark.parametrize("precision", ["q4_0", "q4_k"])
def test_gptq_keeps_ggml_types_and_adds_no_tensor(wide_f32, text, precision):
    plain = nspeed.quantize_model(wide_f32, precision=precision, method="rtn", threads=1)
    gptq = nspeed.quantize_model(wide_f32, precision=precision, method="gptq", calib=text, **SMALL)
    assert stored_types(gptq) == stored_types(plain)
    assert tensor_bytes(gptq) == tensor_bytes(plain)
    assert divergence(gptq, wide_f32) < 0.8 * divergence(plain, wide_f32)


def test_a_target_size_is_filled_and_never_passed(f32, text):
    losses = []
    for size in (170_000, 230_000, 300_000):
        path = nspeed.quantize_model(f32, target_size=f"{size / 1000}kB", calib=text, **SMALL)
        assert 0.95 * size < path.stat().st_size <= size
        losses.append(divergence(path, f32))
    assert losses[0] > 2 * losses[1] > 4 * losses[2]


def test_the_bits_go_where_errors_hurt(tmp_path, text):
    folder = tiny_checkpoint(tmp_path / "model", hidden_size=128, intermediate_size=128)
    with edited_tensors(folder) as tensors:
        tensors["model.layers.0.mlp.down_proj.weight"] *= 0.01
    formats = formats_by_name(nspeed.quantize_model(folder, method="best", calib=text, **SMALL))
    assert formats["blk.0.ffn_up.weight"].bits == 2
    assert formats["blk.1.ffn_up.weight"].bits >= 4


def test_best_keeps_overrides_and_a_named_table(f32, text):
    override = {"blk.0.attn_v": "int8", "blk.1.ffn_up": "fp16"}
    formats = formats_by_name(nspeed.quantize_model(f32, weight_dtype="nf4", override=override, method="best", **SMALL))
    assert (formats["blk.0.attn_v.weight"].name, formats["blk.1.ffn_up.weight"].label) == ("int8", "f16")
    names = {getattr(form, "name", "") for form in formats.values()}
    assert "nf4" in names
    assert "int4" not in names


def test_widths_that_no_block_divides(odd_f32, text):
    best = nspeed.quantize_model(odd_f32, method="best", calib=text, **SMALL)
    assert divergence(best, odd_f32) < 0.8 * divergence(
        nspeed.quantize_model(odd_f32, method="rtn", threads=1), odd_f32
    )


def test_the_seed_chooses_from_the_built_in_text(f32):
    first, again, other = (
        nspeed.quantize_model(f32, f"{number}.gguf", method="gptq", calib_seed=seed, **SMALL).read_bytes()
        for number, seed in enumerate((0, 0, 1))
    )
    assert first == again != other
    assert divergence("0.gguf", f32) < divergence(nspeed.quantize_model(f32, method="rtn", threads=1), f32)


@pytest.mark.parametrize("method", ["gptq", "best"])
@pytest.mark.parametrize("content", ["a", "a" * 500, "\N{SNOWMAN} " * 3], ids=["one", "repeated", "few"])
def test_degenerate_text_gives_a_finite_model_that_is_still_close(f32, tmp_path, method, content):
    (tmp_path / "poor.txt").write_text(content)
    path = nspeed.quantize_model(f32, method=method, weight_dtype="int6", calib="poor.txt", damp=0, **SMALL)
    assert divergence(path, f32) < divergence(nspeed.quantize_model(f32, method="rtn", threads=1), f32)


@pytest.mark.parametrize("flags", [(), ("--precision", "q4_0", "--method", "gptq"), ("--target_size", "200kB")])
def test_a_saved_recipe_gives_the_same_file_again(f32, text, tmp_path, flags):
    calibration = ("--calib", text, *FLAGS) if flags else ("--method", "rtn")
    ns_ok("quantize", f32, "--out_file", "first.gguf", "--save_recipe", "recipe.json", *flags, *calibration)
    ns_ok("quantize", f32, "--out_file", "again.gguf", "--recipe", "recipe.json", "--nthread", 1)
    assert (tmp_path / "first.gguf").read_bytes() == (tmp_path / "again.gguf").read_bytes()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["again.gguf", "first.gguf", "recipe.json"]


def edited_recipe(f32, tmp_path, edit):
    ns_ok("quantize", f32, "--out_file", "plain.gguf", "--save_recipe", "recipe.json", "--method", "rtn")
    recipe = json.loads((tmp_path / "recipe.json").read_text())
    edit(recipe, recipe["tensors"]["blk.0.ffn_down.weight"])
    (tmp_path / "recipe.json").write_text(json.dumps(recipe), encoding="utf-8-sig")
    return ("quantize", f32, "--out_file", "edited.gguf", "--recipe", "recipe.json")


def test_an_edited_recipe_changes_only_that_matrix(f32, text, tmp_path):
    command = edited_recipe(f32, tmp_path, lambda _, down: down.update(rounding="gptq", hadamard=32))
    ns_ok(*command, "--calib", text, *FLAGS)
    with ModelFile("plain.gguf") as plain, ModelFile("edited.gguf") as edited:
        changed = [name for name, one in edited.weights.items() if (one.read() != plain.weights[name].read()).any()]
        assert changed == ["blk.0.ffn_down.weight"]
        assert edited.weights[changed[0]].transform.hadamard == 32


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda recipe, _: recipe.update(version=2), ["newer nspeed"]),
        (lambda recipe, _: recipe.pop("formats"), ["lacks 'formats'"]),
        (lambda recipe, _: recipe["tensors"].popitem(), ["another model"]),
        (lambda recipe, _: recipe["tensors"]["token_embd.weight"].update(rounding="gptq"), ["token_embd"]),
        (lambda recipe, _: recipe["formats"]["int4 g128 sym"].update(bias=3), ["cannot write", "int4"]),
        (lambda recipe, _: recipe.update(calibration={"calib_iters": 0}), ["calib_iters"]),
        (lambda _, down: down.update(format="int9"), ["ffn_down", "int9"]),
        (lambda _, down: down.update(hadamard=128), ["ffn_down", "192"]),
        (lambda _, down: down.update(colour=1), ["colour"]),
    ],
)
def test_a_bad_recipe_is_refused(f32, tmp_path, edit, words):
    assert_refused(edited_recipe(f32, tmp_path, edit), 1, *words)


@pytest.mark.parametrize(
    ("flags", "code", "words"),
    [
        ("--method awq", 2, ["awq", "gptq"]),
        ("--method rtn --calib empty.txt", 2, ["calib", "method"]),
        ("--method gptq --target_size 1MB", 2, ["target_size", "best"]),
        ("--target_size 1MB --weight_dtype int8", 2, ["target_size", "weight_dtype"]),
        ("--target_size big", 2, ["900MB"]),
        ("--target_size 10kB", 2, ["too small", "2 bits"]),
        ("--method best --precision q4_0", 2, ["llama.cpp", "gptq"]),
        ("--method best --weight_dtype fp8", 2, ["fp8"]),
        ("--method gptq --weight_dtype bf16", 2, ["bf16"]),
        ("--method gptq --damp nan", 2, ["damp"]),
        ("--method gptq --calib_len 513", 2, ["513", "512"]),
        ("--method gptq --calib_split train", 2, ["data set"]),
        ("--method gptq --calib empty.txt", 1, ["empty"]),
        ("--method gptq --calib missing.txt", 1, ["missing.txt"]),
        ("--method gptq --calib empty.txt --out_file empty.txt", 1, ["overwrite"]),
        ("--recipe empty.txt", 1, ["not a valid recipe"]),
        ("--recipe empty.txt --weight_dtype int5", 2, ["recipe"]),
        ("--recipe empty.txt --weight_dtype int4", 2, ["recipe"]),
        ("--out_file same --save_recipe same", 2, ["both"]),
    ],
)
def test_bad_requests_are_refused_and_leave_nothing(f32, tmp_path, flags, code, words):
    (tmp_path / "empty.txt").write_text(" \n")
    assert_refused(["quantize", f32, *flags.split()], code, *words)


def test_progress_rises_to_its_total(f32):
    seen = []
    nspeed.quantize_model(f32, method="best", calib_iters=2, calib_len=16, progress=lambda *count: seen.append(count))
    assert seen == sorted(seen)
    assert len({total for _, total in seen}) == 1
    assert seen[-1][0] == seen[-1][1]


@pytest.mark.parametrize(
    ("method", "own_text"), [("auto", True), ("gptq", False), ("best", True), ("smoothquant", False)]
)
def test_a_file_from_llama_cpp_is_calibrated_and_gains_no_tokenizer(f32, text, tmp_path, method, own_text):
    foreign_file(tmp_path / "foreign.gguf", f32.parent)
    path = nspeed.quantize_model("foreign.gguf", method=method, calib=None if own_text else text, **SMALL)
    assert divergence(path, f32) < divergence(nspeed.quantize_model(f32, method="rtn", threads=1), f32)
    with ModelFile(path) as file:
        assert tokenizer_keys.TOKENIZER_JSON not in file.metadata


def test_other_text_replaces_a_recipes_whole_data_set_and_unused_damping_is_refused(f32, text, tmp_path):
    def edit(recipe, down):
        down.update(hadamard=32)
        recipe.update(calibration={"calib": "owner/set", "calib_split": "train"})

    command = (*edited_recipe(f32, tmp_path, edit), "--calib", text, *FLAGS)
    assert_refused([*command, "--damp", 0.1], 2, "damp")
    ns_ok(*command)


@pytest.mark.parametrize(
    "options",
    [
        {"precision": "q4_k_m", "override": "*.attn_v=f32"},
        {"weight_dtype": "nf4", "scale_dtype": "fp8", "override": ["*.attn_q=bf16", "*.attn_k=q8_0"]},
        {"weight_dtype": "fp8", "compute_dtype": "bf16"},
        {"weight_dtype": "fp16"},
        {"alg": "asym", "group_size": -1, "act_quant_mode": "per_batch"},
    ],
    ids=str,
)
def test_a_recipe_holds_any_format(f32, options):
    first = nspeed.quantize_model(f32, "first.gguf", save_recipe="recipe.json", method="rtn", threads=1, **options)
    assert nspeed.quantize_model(f32, recipe="recipe.json", threads=1).read_bytes() == first.read_bytes()


def test_missing_text_is_noticed_before_the_model_is_fetched(monkeypatch):
    monkeypatch.setattr("nspeed.convert.open_checkpoint", lambda *_, **__: pytest.fail("fetched"))
    with pytest.raises(nspeed.InputError, match=r"missing\.txt"):
        nspeed.quantize_model("owner/model", method="best", calib="missing.txt")


def test_a_speech_model_hears_nothing_of_calibration(tmp_path):
    assert "--method" not in ns_ok("quantize", tiny_whisper(tmp_path / "whisper"), "--nthread", 1).stderr


def test_running_a_model_imports_no_calibration():
    script = "import sys, nspeed.cli.run, nspeed.compat.loading; sys.exit('nspeed.quantize.calibration' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == 0


def test_a_recipe_holds_options_that_were_numpy_values(f32, text, tmp_path):
    options = {"damp": np.float32(0.25), "act_order": np.False_, "calib_shuffle": np.False_, "calib_len": 16}
    nspeed.quantize_model(f32, method="gptq", calib=text, calib_iters=1, save_recipe="r.json", threads=1, **options)
    assert json.loads((tmp_path / "r.json").read_text())["calibration"].items() >= options.items()
