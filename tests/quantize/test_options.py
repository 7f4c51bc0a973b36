"""Defaults, spellings, overrides, and the options that cannot go together."""

import itertools

import numpy as np
import pytest

import nspeed
from nspeed.quantize.config import Settings
from nspeed.quantize.options import DECLARED, QuantizeKeywords
from support.conversion import TOKENS
from support.weights.quantizing import decoded, flags, formats_of, relative_error, stored_types


@pytest.mark.parametrize(
    ("short", "whole"),
    [
        ({}, flags("int4", 128, "int8")),
        ({"weight_dtype": "INT7", "group_size": 0}, flags("int7", 128, "int8")),
        ({"weight_dtype": "int8"}, flags("int8", -1, "int8")),
        ({"weight_dtype": "nf4", "compute_dtype": "AUTO"}, flags("nf4", 128, "int8")),
        ({"weight_dtype": "fp4_e2m1", "scale_dtype": "bfloat16"}, flags("fp4", 128, "int8", "bf16")),
        ({"weight_dtype": "fp8_e4m3", "group_size": np.int64(32)}, flags("fp8", 32, "fp32")),
        ({"precision": "F16", "compute_dtype": "float16"}, flags("fp16", -1, "fp16")),
        ({"precision": "Q4_J_I8_G32", "group_size": 32}, flags("int4", 32, "int8", "fp32")),
    ],
)
def test_defaults_and_spellings(short, whole):
    assert Settings(**short) == Settings(**whole)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weight_dtype": "int1"}, "Use int2, .*, nf4, fp4, fp8, fp8_e5m2, fp16 or bf16"),
        ({"group_size": 48}, "16, 32, 64, 128, 256 or -1"),
        ({"group_size": "32"}, "16, 32, 64, 128, 256 or -1"),
        ({"scale_dtype": "int8"}, "fp32, fp16, bf16 or fp8"),
        ({"groupsize": 32}, "no option 'groupsize'. It takes model, .*group_size, .*act_scales, threads"),
        ({"use_ggml": "no"}, "True or False"),
        ({"precision": "q4"}, "q4_j_i8_g128, .*q4_k_m"),
        ({"weight_dtype": "fp8", "compute_dtype": "int8"}, "cannot hold fp8 weights. Use bf16, fp16 or fp32"),
        ({"weight_dtype": "bf16", "compute_dtype": "int8"}, "cannot hold bf16 weights. Use bf16, fp16 or fp32"),
        ({"weight_dtype": "nf4", "alg": "asym"}, "Use alg sym, or int2 to int8"),
        ({"weight_dtype": "fp16", "group_size": 32}, "no groups or scales"),
        ({"weight_dtype": "bf16", "scale_dtype": "fp32"}, "no groups or scales"),
        ({"use_ggml": True, "group_size": 128}, r"No ggml type has group_size 128.*\(q4_0\).*\(q6_k\)"),
        ({"use_ggml": True, "weight_dtype": "int8", "alg": "asym"}, r"int8 sym at group_size 32 \(q8_0\)"),
        ({"use_ggml": True, "compute_dtype": "fp32"}, "fp16 scales and int8 compute"),
        ({"use_ggml": True, "precision": "q4_j_i8_g32"}, "not a ggml type.*q4_0"),
        ({"precision": "q4_0", "weight_dtype": "int8"}, "has weight_dtype int4, not int8"),
        ({"override": "ffn_down"}, "GLOB=DTYPE"),
        ({"override": "*=int9"}, "Use int2, .*f32"),
        ({"override": "*=q4_k_m"}, "cannot be 'q4_k_m'"),
        ({"override": "*.down_proj=int8"}, r"matches no matrix.*blk\.\*\.ffn_down"),
        ({"override": "*_norm=int8"}, "matches no matrix"),
    ],
    ids=str,
)
def test_impossible_options_are_refused_with_the_valid_choices(odd_f32, out, options, message):
    with pytest.raises(nspeed.OptionError, match=message):
        nspeed.quantize_model(odd_f32, out, **options)
    assert not list(out.parent.iterdir())


def test_type_checkers_know_every_option():
    assert list(QuantizeKeywords.__annotations__) == list(DECLARED)


def test_the_text_that_keys_cached_files_stays():
    assert repr(Settings(weight_dtype="int8", group_size=128)) == (
        "Settings(scheme=Scheme(weight_dtype='int8', group_size=128, alg='sym', scale_dtype='fp16', "
        "compute_dtype='int8'), overrides=(), activations='per_batch_ic_block_sym')"
    )


def test_settings_that_differ_have_different_default_names():
    choices = [("int4", "int8"), (32, -1), ("int8", "fp32"), ("fp16", "fp32"), ("sym", "asym")]
    settings = [Settings(**flags(*one)) for one in itertools.product(*choices)]
    settings += [Settings(precision=name) for name in ("q4_0", "q4_k", "q4_k_m", "f16")]
    settings += [Settings(override=text) for text in (None, "*v=int8", "*k=int8", "*k=int6")]
    assert len({one.suffix for one in settings}) == len(settings)


def test_overrides_change_only_what_they_match_and_the_last_wins(odd_f32, out):
    override = ["*.ffn_*=int6", "blk.1.ffn_down.weight=f32", "blk.0.attn_[qk]=nf4_j_f32_g128", "output=int6"]
    formats = formats_of(
        nspeed.quantize_model(odd_f32, out, group_size=64, alg="asym", override=override, method="rtn")
    )
    usual = formats_of(
        nspeed.quantize_model(odd_f32, out.with_name("usual.gguf"), group_size=64, alg="asym", method="rtn")
    )
    assert {name: form.label for name, form in formats.items() if form != usual[name]} == {
        **{f"blk.{layer}.ffn_{kind}": "int6 g64 asym" for layer in (0, 1) for kind in ("gate", "up", "down")},
        "blk.1.ffn_down": "f32",
        "blk.0.attn_q": "nf4 g128",
        "blk.0.attn_k": "nf4 g128",
        "output": "int6 g32 asym",
    }
    np.testing.assert_array_equal(decoded(out, "blk.1.ffn_down.weight"), decoded(odd_f32, "blk.1.ffn_down.weight"))


@pytest.mark.parametrize(
    ("options", "dtype", "label", "compute"),
    [
        ({}, "int8", "int8 g128 sym", "int8"),
        ({"weight_dtype": "int8"}, "int4", "int4 g128 sym", "int8"),
        ({"alg": "asym", "compute_dtype": "int8"}, "fp8", "fp8 g128", "f32"),
        ({"group_size": 32, "scale_dtype": "fp32", "compute_dtype": "bf16"}, "bf16", "bf16", "bf16"),
        ({"weight_dtype": "fp16"}, "int4", "int4 g128 sym", "int8"),
    ],
)
def test_an_override_takes_the_other_options_that_it_can_use(odd_f32, out, options, dtype, label, compute):
    form = formats_of(nspeed.quantize_model(odd_f32, out, override={"*.attn_v": dtype}, method="rtn", **options))[
        "blk.0.attn_v"
    ]
    assert (form.label, form.compute) == (label, compute)


def test_overrides_of_a_ggml_type_stay_in_ggml_s_types_or_warn(wide_f32, out, caplog):
    override = {"*.attn_q": "int8", "*.attn_k": "int5", "*.attn_v": "q6_k", "*.ffn_up": "fp16"}
    types = stored_types(nspeed.quantize_model(wide_f32, out, precision="q4_k", override=override, method="rtn"))
    assert [types[f"blk.0{pattern[1:]}.weight"] for pattern in override] == ["Q8_0", "Q5_K", "Q6_K", "F16"]
    assert not caplog.text
    nspeed.quantize_model(wide_f32, out, precision="q4_0", override="*.attn_q=int3", method="rtn")
    assert "llama.cpp will not run this file" in caplog.text


def test_matrices_that_share_an_input_may_differ_in_every_way(wide_f32, out):
    override = {"*_q": "q8_0", "*_k": "bf16", "*.attn_v": "q6_k", "*_gate": "f32", "token_embd": "fp16"}
    nspeed.quantize_model(wide_f32, out, weight_dtype="int8", override=override)
    with nspeed.load(out, threads=1) as model, nspeed.load(wide_f32, threads=1) as original:
        assert relative_error(model.logits(TOKENS), original.logits(TOKENS)) < 0.1
