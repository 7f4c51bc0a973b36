"""What a calibrated file says that it lost. The oracle is the runtime, on the file as it was written."""

import numpy as np
import pytest

import nspeed
from nspeed.formats.model_file import ModelFile
from nspeed.formats.quality import QUALITY_BYTES, read_quality
from nspeed.quantize.calibration import comparison
from nspeed.quantize.calibration.text import held_out_windows
from support.commands import ns_json, ns_ok
from support.models.checkpoints import TRAINING_TEXT
from support.models.family_cases import all_cases

SHORT = {"calib_iters": 2, "calib_len": 32, "threads": 1}


@pytest.fixture(autouse=True)
def several_blocks_of_logits(monkeypatch):
    monkeypatch.setattr(comparison, "_HEAD_ROWS", 48)


def quality(path):
    with ModelFile(path) as file:
        return read_quality(file.metadata)


def measured(path, reference):
    with (
        nspeed.load(reference, threads=1, memory_dtype="f32") as exact,
        nspeed.load(path, threads=1, memory_dtype="f32") as rounded,
    ):
        windows = held_out_windows(exact.tokenizer, min(512, exact.engine.context_length))
        both = [np.concatenate([model.logits(one)[:-1] for one in windows], dtype=float) for model in (exact, rounded)]
    expected, found = (logits - np.logaddexp.reduce(logits, axis=1, keepdims=True) for logits in both)
    kl = (np.exp(expected) * (expected - found)).sum(axis=1).mean()
    return kl, np.mean(expected.argmax(axis=1) == found.argmax(axis=1)), len(expected)


def assert_true_to_the_file(path, reference):
    said, (kl, agreement, tokens) = quality(path), measured(path, reference)
    assert (said.kl, said.tokens) == (pytest.approx(kl, rel=0.005), tokens)
    assert said.top1_agreement == pytest.approx(agreement, abs=2.5 / tokens)


@pytest.mark.parametrize(
    "options",
    [
        {"method": "auto"},
        {"method": "gptq", "precision": "q4_k"},
        {"method": "gptq", "weight_dtype": "int8", "override": ["*.ffn_*=bf16", "token_embd=bf16", "output=bf16"]},
        {"method": "smoothquant", "act_quant_mode": "static"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_the_figures_are_those_of_the_written_file(wide_f32, out, options):
    assert_true_to_the_file(nspeed.quantize_model(wide_f32, out, **options, **SHORT), wide_f32)
    assert quality(out).method == options["method"]


@pytest.mark.parametrize("family", ["gemma2", "granitemoe", "phi"])
def test_a_capped_scaled_or_biased_head_and_experts_are_measured(family, tmp_path, out):
    next(case for case in all_cases() if case.name.startswith(family)).prepare(tmp_path)
    f32 = nspeed.convert_model(tmp_path, tmp_path / "f32.gguf")
    assert_true_to_the_file(nspeed.quantize_model(f32, out, method="gptq", **SHORT), f32)


def test_perplexity_agrees_on_the_same_tokens(wide_f32, tmp_path, out, monkeypatch):
    def as_perplexity_cuts_it(tokenizer, _):
        ids = tokenizer.encode(text.read_text())
        return [ids[:128], ids[128:256]]

    (text := tmp_path / "text.txt").write_text(TRAINING_TEXT * 8)
    monkeypatch.setattr("nspeed.quantize.calibration.session.held_out_windows", as_perplexity_cuts_it)
    said = quality(nspeed.quantize_model(wide_f32, out, **SHORT))
    (result,) = nspeed.perplexity(out, text, reference=wide_f32, ctx_size=128, chunks=2, memory_dtype="f32", threads=1)
    # Its reference has an f16 cache.
    assert (said.kl, said.tokens) == (pytest.approx(result.kl, rel=0.01), result.tokens)
    assert said.top1_agreement == pytest.approx(result.top1_agreement, abs=0.01)


def test_inspect_shows_them_and_nothing_else_is_kept(wide_f32, tmp_path, out):
    (text := tmp_path / "private-notes.txt").write_text("The password is swordfish. " * 20)
    plain = nspeed.quantize_model(wide_f32, tmp_path / "plain.gguf", method="rtn", threads=1)
    said = quality(nspeed.quantize_model(wide_f32, out, method="gptq", calib=text, **SHORT))
    assert ns_json("inspect", out)["quality"] == vars(said)
    assert f"KL divergence {said.kl:.3g}, top-1" in ns_ok("inspect", out).stdout
    assert ns_json("inspect", plain)["quality"] is None
    assert not any(word in out.read_bytes() for word in (b"private-notes", b"swordfish"))
    assert 0 < out.stat().st_size - plain.stat().st_size <= QUALITY_BYTES
    with ModelFile(out) as file:
        assert read_quality(file.source().metadata) is None
