import os
import re
import shutil
from pathlib import Path

import gguf
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from support.commands import assert_refused, ns_ok


def test_with_no_model_it_takes_the_newest_unquantized_file(f32_file, int4_file):
    for time, (name, source) in enumerate([("z.gguf", f32_file), ("b-f32.gguf", f32_file), ("c.gguf", int4_file)]):
        os.utime(shutil.copy(source, name), (time, time))
    Path("damaged.gguf").write_text("no model")
    result = ns_ok("quantize", "--method", "rtn")
    assert "Using b-f32.gguf" in result.stderr
    assert "Skipping damaged.gguf" in result.stderr
    assert Path("b-int4-g128.gguf").read_bytes() == int4_file.read_bytes()


def test_it_ends_with_both_sizes_and_the_bits_per_weight(f32_file):
    summary = ns_ok("quantize", f32_file, "--out_file", "a.gguf", "--method", "rtn").stdout
    before, after, bits = map(float, re.search(r"([\d.]+) kB -> ([\d.]+) kB, ([\d.]+) bits", summary).groups())
    assert before == pytest.approx(f32_file.stat().st_size / 1e3, abs=0.06)
    assert after == pytest.approx(Path("a.gguf").stat().st_size / 1e3, abs=0.06)
    stored = sum(tensor.n_bytes for tensor in gguf.GGUFReader("a.gguf").tensors)
    count = sum(tensor.n_elements for tensor in gguf.GGUFReader(f32_file).tensors)
    assert bits == pytest.approx(8 * stored / count, abs=0.006)


def test_the_size_before_counts_every_part_of_a_split_file(f32_file):
    reader = gguf.GGUFReader(f32_file)
    writer = gguf.GGUFWriter("split.gguf", "llama", split_max_tensors=8)
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key != "general.architecture":
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    size = sum(path.stat().st_size for path in Path().iterdir())
    assert f"{size / 1e3:.1f} kB -> " in ns_ok("quantize", "split-00001-of-00003.gguf", "--method", "rtn").stdout


def test_both_spellings_and_any_case_give_the_same_file(f32_file):
    flags = "--weight_dtype int8 --group_size 32 --alg asym --scale_dtype fp32 --compute_dtype int8 --out_file a.gguf"
    ns_ok("quantize", "--model_file", f32_file, *flags.split())
    flags = "--weight-dtype INT8 --group-size 32 --alg asym --scale-dtype float32 --lowp_mode INT8 --out-file b.gguf"
    ns_ok("quantize", "--model-file", f32_file, "--nthread", 1, *flags.split())
    assert Path("a.gguf").read_bytes() == Path("b.gguf").read_bytes()
    with ModelFile("a.gguf") as file:
        assert file.weights["blk.0.ffn_up.weight"].format.label.startswith("int8 g32 asym")


def test_group_minus_one_is_per_channel(f32_file):
    ns_ok("quantize", f32_file, "--group_size", -1, "--out_file", "a.gguf", "--method", "rtn")
    assert (
        Path("a.gguf").read_bytes()
        == nspeed.quantize_model(f32_file, "b.gguf", group_size=-1, method="rtn").read_bytes()
    )


def test_a_precision_and_use_ggml_name_the_file_and_note_what_falls_back(f32_file):
    assert "not whole Q4_K blocks" in ns_ok("quantize", f32_file, "--precision", "Q4_K_M", "--method", "rtn").stderr
    assert "bits per weight" in ns_ok("quantize", f32_file, "--use-ggml", "--alg", "asym", "--method", "rtn").stdout
    assert sorted(path.name for path in Path().iterdir()) == ["tiny-q4_1.gguf", "tiny-q4_k_m.gguf"]
    assert_refused(["quantize", "tiny-q4_1.gguf"], 1, "already quantized")


def test_overrides_may_be_repeated(f32_file):
    ns_ok(
        "quantize",
        f32_file,
        "--override",
        "*.ffn_*=int6",
        "--override",
        "*_up=BF16",
        "--out_file",
        "a.gguf",
        "--method",
        "rtn",
    )
    with ModelFile("a.gguf") as file:
        labels = [file.weights[f"blk.1.{name}.weight"].format.label for name in ("attn_q", "ffn_down", "ffn_up")]
    assert labels == ["int4 g128 sym", "int6 g128 sym", "bf16"]


def test_options_that_cannot_go_together_exit_2_and_write_nothing(f32_file):
    assert_refused(["quantize", f32_file, "--weight_dtype", "fp8", "--compute_dtype", "int8"], 2, "bf16, fp16 or fp32")
    assert_refused(["quantize", f32_file, "--weight_dtype", "int44"], 2, "int2", "fp8_e5m2")
    assert_refused(["quantize", f32_file, "--override", "*.mlp=int8"], 2, "blk.*.ffn_down")


def test_a_checkpoint_is_quantized_with_no_f32_copy(checkpoint, int4_file, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", "cache")
    ns_ok("quantize", checkpoint, "--method", "rtn")
    assert list(Path().iterdir()) == [Path("tiny-1.5M-int4-g128.gguf")]
    direct, through_f32 = (
        {tensor.name: tensor.data.tobytes() for tensor in gguf.GGUFReader(path).tensors}
        for path in ("tiny-1.5M-int4-g128.gguf", int4_file)
    )
    assert direct == through_f32


@pytest.mark.parametrize(
    ("flag", "value"),
    [
        ("--weight_dtype", "int44"),
        ("--group_size", "7"),
        ("--group_size", "many"),
        ("--alg", "other"),
        ("--scale_dtype", "fp64"),
        ("--lowp-mode", "int1"),
        ("--nthread", "0"),
        ("--precision", "q4_z"),
        ("--override", "ffn_down"),
    ],
)
def test_a_bad_flag_is_reported_before_any_file_is_read(flag, value):
    assert_refused(["quantize", flag, value], 2, value)
    assert_refused(["quantize", "absent.gguf", flag, value], 2, value)


def test_bad_inputs_keep_the_existing_output(f32_file, int4_file):
    assert_refused(["quantize"], 1, "ns-convert")
    Path("kept.gguf").write_text("precious")
    Path("cut.gguf").write_bytes(f32_file.read_bytes()[:-1000])
    for model, word in [(int4_file, "already quantized"), ("cut.gguf", "cut"), ("absent.gguf", "does not exist")]:
        assert_refused(["quantize", model, "--out_file", "kept.gguf"], 1, word)
    assert_refused(["quantize", "kept.gguf", "--model_file", f32_file], 2, "once")


@pytest.mark.parametrize("output", ["a.gguf", "./a.gguf", "soft.gguf", "hard.gguf"])
def test_the_input_is_never_the_output(f32_file, output):
    shutil.copy(f32_file, "a.gguf")
    Path("soft.gguf").symlink_to("a.gguf")
    Path("hard.gguf").hardlink_to("a.gguf")
    assert_refused(["quantize", "a.gguf", "--out_file", output], 1, "overwrite")
