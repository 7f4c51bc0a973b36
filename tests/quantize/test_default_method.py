"""What the method auto comes to, for each format and model. The oracle is the file of a method that is named."""

import json
import math
import re
from collections import Counter
from pathlib import Path

import gguf
import numpy as np
import pytest
import transformers

import nspeed
from nspeed.compat import Model
from nspeed.formats.model_file import ModelFile
from nspeed.formats.quality import QUALITY_BYTES
from nspeed.formats.save import float_formats, save_model
from nspeed.formats.source import ModelSource
from nspeed.quantize.config import parse_method, resolve_method
from nspeed.quantize.options import USUAL_WINDOWS
from support.commands import assert_refused, ns_json, ns_ok
from support.models.checkpoints import tiny_checkpoint
from support.models.speech import tiny_whisper
from support.weights.quantizing import formats_of, stored_types

SHORT = {"calib_iters": 4, "calib_len": 32}
FLAGS = ("--calib_iters", 4, "--calib_len", 32, "--nthread", 1)


@pytest.fixture(scope="module")
def f32(tmp_path_factory):
    folder = tiny_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=128, intermediate_size=128)
    return nspeed.convert_model(folder, folder / "tiny-f32.gguf")


@pytest.fixture(scope="module")
def whisper(tmp_path_factory):
    return tiny_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def made(model, name, **options):
    return nspeed.quantize_model(model, f"{name}.gguf", threads=1, **options)


def has_transforms(path):
    with ModelFile(path) as file:
        return any(weight.transform for weight in file.weights.values())


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({}, "auto"),
        *(({"weight_dtype": name}, "auto") for name in ("int2", "int7", "nf4", "fp4", "tcq2", "tcq5")),
        ({"alg": "asym", "group_size": 32, "scale_dtype": "fp32", "compute_dtype": "fp32"}, "auto"),
        ({"act_quant_mode": "PER_BATCH_IC_BLOCK_SYM"}, "auto"),
        *(({"precision": name}, "gptq") for name in ("q4_j_i8_g128", "nf4_j_f32_g128", "q4_0", "q4_k_m", "q6_k")),
        ({"use_ggml": True}, "gptq"),
        ({"act_quant_mode": "PER_BATCH"}, "gptq"),
        ({"act_quant_mode": "STATIC", "calib_iters": 2}, "rtn"),
        *(({"weight_dtype": name}, "rtn") for name in ("int8", "fp8", "fp8_e5m2", "fp16", "bf16")),
        *(({"precision": name}, "rtn") for name in ("q8_0", "q8e4m3_j_f32_g128", "f16")),
        ({"weight_dtype": "int8", "damp": 0.01}, "gptq"),
        ({"precision": "q8_0", "calib_seed": 0}, "gptq"),
        ({"target_size": "1MB"}, "best"),
        ({"target_size": "1MB", "method": "auto"}, "auto"),
        ({"weight_dtype": "tcq3", "method": "best"}, "best"),
    ],
    ids=str,
)
def test_the_options_decide_the_method(options, method):
    assert resolve_method(*parse_method(options)) == method


def test_the_command_and_the_function_give_one_transformed_file_in_the_size_of_rtn(f32):
    ns_ok("quantize", f32, *FLAGS)
    default = Path("tiny-int4-g128.gguf")
    assert default.read_bytes() == made(f32, "auto", method="auto", **SHORT).read_bytes()
    assert has_transforms(default)
    assert default.stat().st_size <= made(f32, "rtn", method="rtn").stat().st_size


@pytest.mark.parametrize(
    "options", [{"precision": "q4_j1_i8_g128"}, {"use_ggml": True}, {"act_quant_mode": "PER_BATCH"}], ids=str
)
def test_named_formats_are_kept_and_gain_error_feedback(f32, options):
    default, plain = made(f32, "default", **options, **SHORT), made(f32, "rtn", method="rtn", **options)
    assert (formats_of(default), stored_types(default)) == (formats_of(plain), stored_types(plain))
    assert not has_transforms(default)
    assert default.read_bytes() == made(f32, "gptq", method="gptq", **options, **SHORT).read_bytes()


@pytest.mark.parametrize(
    "options",
    [{"weight_dtype": "int8"}, {"precision": "q8_0"}, {"weight_dtype": "bf16"}, {"act_quant_mode": "STATIC", **SHORT}],
    ids=str,
)
def test_eight_bits_floats_and_static_scales_are_rounded_to_nearest(f32, options):
    assert made(f32, "default", **options).read_bytes() == made(f32, "rtn", method="rtn", **options).read_bytes()


def test_eight_bits_are_calibrated_on_request(f32):
    default, gptq = (made(f32, method, weight_dtype="int8", method=method, **SHORT) for method in ("auto", "gptq"))
    assert default.read_bytes() == gptq.read_bytes()


@pytest.mark.parametrize("options", [{"method": "rtn"}, {"method": "gptq", **SHORT}], ids=["rtn", "gptq"])
@pytest.mark.parametrize("dtype", ["int3", "tcq3"])
def test_rtn_and_gptq_give_exactly_the_named_type(f32, options, dtype):
    path = made(f32, "out", weight_dtype=dtype, **options)
    assert {form.name for name, form in formats_of(path).items() if re.search("(attn|ffn)_(?!norm)", name)} == {dtype}
    assert not has_transforms(path)


@pytest.mark.parametrize(
    "options",
    [
        {"override": "*=int4"},
        {"override": "*=q4_0"},
        {"weight_dtype": "int2", "group_size": -1, "override": ["token_embd=int8", "output=int8"]},
    ],
    ids=str,
)
def test_a_size_with_no_room_for_transforms_gets_error_feedback_alone(f32, options):
    default = made(f32, "default", **options, **SHORT)
    assert default.read_bytes() == made(f32, "gptq", method="gptq", **options, **SHORT).read_bytes()
    assert default.stat().st_size <= made(f32, "rtn", method="rtn", **options).stat().st_size + QUALITY_BYTES


def test_overrides_that_leave_no_codes_need_no_calibration(f32):
    assert ns_ok("quantize", f32, "--override", "*=bf16").stdout.endswith("rounded to nearest (--method rtn)\n")
    assert_refused(["quantize", f32, "--override", "*=bf16", "--calib_iters", 2], 2, "calib_iters", "floats")


@pytest.mark.parametrize(
    ("options", "warns"),
    [({}, False), ({"group_size": 32}, True), ({"alg": "asym"}, True), ({"weight_dtype": "nf4", "alg": "sym"}, False)],
    ids=str,
)
def test_a_target_size_says_which_format_flags_it_passes_over(f32, caplog, options, warns):
    made(f32, "out", method="auto", target_size="220kB", **options, **SHORT)
    assert ("cannot be rotated" in caplog.text) == warns


def test_an_added_token_that_the_embedding_lacks_does_not_stop_calibration(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model")
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(["between"])  # The calibration text has this word, and the held-out text does not.
    tokenizer.save_pretrained(folder)
    assert has_transforms(made(folder, "default"))


def test_speech_is_rounded_at_once_and_a_note_says_why(whisper):
    result = ns_ok("quantize", whisper, "--weight_dtype", "int4", "--out_file", "a.gguf", "--nthread", 1)
    assert "no calibration" in result.stderr
    assert "(--method rtn)" in result.stdout
    assert Path("a.gguf").read_bytes() == made(whisper, "rtn", weight_dtype="int4", method="rtn").read_bytes()


@pytest.mark.parametrize(
    "flags", ["--damp 0.01", "--calib_iters 2 --weight_dtype int8", "--target_size 1MB --method auto"]
)
def test_a_calibration_flag_for_speech_is_refused(whisper, flags):
    assert_refused(["quantize", whisper, *flags.split()], 2, flags.split()[0][2:], "text", "Leave")


def test_a_file_without_a_tokenizer_is_rounded_at_once(f32):
    with ModelFile(f32) as file:
        source = file.source()
        metadata = {key: value for key, value in source.metadata.items() if "tokenizer" not in key}
        save_model("bare.gguf", ModelSource(metadata, source.tensors), float_formats(source, "f32"))
    assert made("bare.gguf", "default").read_bytes() == made("bare.gguf", "rtn", method="rtn").read_bytes()
    assert_refused(["quantize", "bare.gguf", "--calib_len", 32], 2, "calib_len", "tokenizer")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--weight_dtype fp16 --calib_iters 2", ["no codes", "calib_iters"]),
        ("--act_quant_mode STATIC --no_act_order", ["act_order", "static"]),
        ("--method rtn --damp 0.1", ["damp", "rtn"]),
        ("--method auto --target_size 1MB --precision q4_0", ["target_size", "precision"]),
        ("--method auto --target_size 1MB --weight_dtype int8", ["target_size", "weight_dtype"]),
        ("--method auto --target_size 1MB --weight_dtype bf16", ["target_size", "no codes"]),
        ("--folding", ["smoothquant"]),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(f32, flags, words):
    assert_refused(["quantize", f32, *flags.split()], 2, *words)


def test_auto_fills_a_target_size(f32):
    path = nspeed.quantize_model(f32, method="auto", target_size="220kB", threads=1, **SHORT)
    assert path.name == "tiny-auto-0.22MB.gguf"
    assert 0.9 * 220_000 < path.stat().st_size <= 220_000


@pytest.mark.parametrize(("options", "method"), [({}, "auto"), ({"precision": "q4_0"}, "gptq")])
def test_a_recipe_records_the_windows_of_the_method_that_ran(f32, options, method):
    first = made(f32, "first", calib_len=16, save_recipe="recipe.json", **options)
    assert json.loads(Path("recipe.json").read_text())["calibration"]["calib_iters"] == USUAL_WINDOWS[method]
    assert made(f32, "again", recipe="recipe.json").read_bytes() == first.read_bytes()


def test_rtn_has_the_plain_name_and_never_replaces_the_default_file(f32):
    default = nspeed.quantize_model(f32, threads=1, **SHORT)
    before = default.read_bytes()
    assert nspeed.quantize_model(f32, method="rtn").name == "tiny-int4-g128~2.gguf"
    assert (default.name, default.read_bytes()) == ("tiny-int4-g128.gguf", before)


@pytest.mark.parametrize(
    ("flags", "ending"),
    [
        (("--method", "rtn"), "rounded to nearest (--method rtn)"),
        (("--precision", "q4_0", *FLAGS), "with error feedback (--method gptq)"),
        (FLAGS, "with input transforms and error feedback (--method auto)"),
    ],
    ids=["rtn", "gptq", "auto"],
)
def test_the_command_says_what_the_file_holds(f32, flags, ending):
    line = ns_ok("quantize", f32, "--out_file", "a.gguf", *flags).stdout.splitlines()[1]
    counts, formats = Counter(), formats_of("a.gguf")
    for tensor in gguf.GGUFReader(f32).tensors:
        if len(tensor.shape) == 2:
            counts[formats[tensor.name.removesuffix(".weight")].name] += math.prod(map(int, tensor.shape))
    shares = {name: int(percent) for percent, name in re.findall(r"(\d+)% (\w+)", line)}
    assert shares == pytest.approx({name: 100 * count / counts.total() for name, count in counts.items()}, abs=0.51)
    assert line.endswith(ending)


def test_only_a_calibrated_run_ends_with_the_loss_that_its_file_records(f32):
    last = ns_ok("quantize", f32, "--out_file", "a.gguf", *FLAGS).stdout.splitlines()[-1]
    kl, percent = map(float, re.search(r"KL divergence ([\d.]+), top-1 agreement ([\d.]+)%", last).groups())
    recorded = ns_json("inspect", "a.gguf")["quality"]
    assert kl == pytest.approx(recorded["kl"], rel=0.01, abs=1e-4)
    assert percent == pytest.approx(100 * recorded["top1_agreement"], abs=0.06)
    assert "KL" not in ns_ok("quantize", f32, "--method", "rtn").stdout


def test_neural_speeds_classes_round_to_nearest(f32, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", "cache")
    model = Model()
    model.init(f32.parent)
    model.quant_model("llama", f32.parent, "theirs.gguf")
    plain = made(f32.parent, "rtn", precision="q4_j_i8_g32", method="rtn")
    assert Path(model.bin_file).read_bytes() == Path("theirs.gguf").read_bytes() == plain.read_bytes()


@pytest.mark.parametrize(
    "flags",
    [
        "--weight_dtype int4 --alg sym --group_size 32 --scale_dtype fp32 --compute_dtype fp32 --model_name llama",
        "--weight_dtype int2 --alg asym --group_size -1 --scale_dtype bf16 --compute_dtype bf16",
        "--weight_dtype int7 --scale_dtype fp8 --compute_dtype fp16",
        "--weight_dtype nf4 --group_size 16",
        "--weight_dtype fp4_e2m1 --compute_dtype fp32",
    ],
)
def test_neural_speeds_flags_set_the_size_of_a_file_that_runs(f32, flags):
    ns_ok("quantize", "--model_file", f32, "--out_file", "auto.bin", *flags.split(), *FLAGS)
    ns_ok("quantize", "--model_file", f32, "--out_file", "rtn.bin", *flags.split(), "--method", "rtn")
    assert Path("auto.bin").stat().st_size <= Path("rtn.bin").stat().st_size
    with nspeed.load("auto.bin", threads=1) as model:
        assert np.isfinite(model.logits([5, 80, 300])).all()
