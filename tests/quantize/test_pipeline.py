"""Which tensors are quantized, and how the work is spread over threads and memory."""

import threading
import tracemalloc

import numpy as np
import pytest

import nspeed
from nspeed.formats import source
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import encode_plain, float_formats, save_model
from support.models import qwen_vl
from support.models.checkpoints import tiny_checkpoint
from support.weights.quantizing import decoded, formats_of, stored_tensors


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("tied", [False, True])
def test_the_embedding_and_head_get_8_bits_and_a_tied_pair_is_stored_once(tmp_path, out, model_type, tied):
    checkpoint = tiny_checkpoint(tmp_path / "model", model_type, tie_word_embeddings=tied)
    f32 = nspeed.convert_model(checkpoint, tmp_path / "f32.gguf")
    labels = {name: form.label for name, form in formats_of(nspeed.quantize_model(f32, out, method="rtn")).items()}
    vocabulary = {name: labels.pop(name) for name in ("token_embd", "output") if name in labels}
    assert list(vocabulary.values()) == ["int8 g32 sym"] * (1 if tied else 2)
    for name, label in labels.items():
        is_exact = any(word in name for word in ("norm", "bias", "position"))
        assert label == ("f32" if is_exact else "int4 g128 sym")
        if is_exact:
            stored = name if name.endswith("bias") else f"{name}.weight"
            np.testing.assert_array_equal(decoded(out, stored), decoded(f32, stored))
    assert list(stored_tensors(out)) == list(stored_tensors(f32))


@pytest.mark.parametrize("precision", ["q3_j_i8_g128_asym", "nf4_j_f32_g128", "q4_0", "iq4_nl", "q4_k_m"])
def test_the_bytes_depend_on_neither_threads_nor_blocks(wide_f32, out, monkeypatch, precision):
    expected = nspeed.quantize_model(wide_f32, out, precision=precision, method="rtn", threads=1).read_bytes()
    for threads, rows in [(2, 128), (5, 48)]:
        monkeypatch.setattr(source, "BLOCK_VALUES", rows * 256)
        assert (
            nspeed.quantize_model(wide_f32, out, precision=precision, method="rtn", threads=threads).read_bytes()
            == expected
        )


def test_threads_work_together_even_on_small_tensors(odd_f32, out):
    with ModelFile(odd_f32) as file:
        first_three, meeting = list(file.weights)[:3], threading.Barrier(3)

        def encode(name, form, rows):
            if name in first_three:
                meeting.wait(timeout=60)
            return encode_plain(name, form, rows)

        save_model(out, file.source(), float_formats(file.source(), "f32"), encode=encode, threads=3)
    assert out.read_bytes() == odd_f32.read_bytes()


def test_progress_rises_to_the_total(odd_f32, out):
    calls = []
    nspeed.quantize_model(odd_f32, out, method="rtn", progress=lambda done, total: calls.append(done / total))
    assert len(calls) > 10
    assert calls == sorted(calls)
    assert calls[-1] == 1


def test_peak_memory_follows_neither_the_layers_nor_the_size_of_a_matrix(tmp_path, out, monkeypatch):
    monkeypatch.setattr("nspeed.quantize.pipeline.learned_metadata", lambda model: {})  # A few MB, for any model.

    def peak_mb(layers, inner):
        folder = tiny_checkpoint(tmp_path / f"{layers}-{inner}", num_hidden_layers=layers, intermediate_size=inner)
        f32 = nspeed.convert_model(folder, folder / "f32.gguf")
        tracemalloc.start()  # NumPy reports its arrays to it.
        try:
            nspeed.quantize_model(f32, out, weight_dtype="int8", threads=1)
            return tracemalloc.get_traced_memory()[1] / 1e6
        finally:
            tracemalloc.stop()

    monkeypatch.setattr(source, "BLOCK_VALUES", 1 << 16)
    small = peak_mb(4, 1024)
    # The further layers hold 7.5 MB at int8.
    assert peak_mb(40, 1024) - small < 2
    # Each matrix is 4.2 MB of floats, and 16 rows of the widest, the least that a block can be, are a quarter of that.
    assert peak_mb(1, 16384) - small < 4.2


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "int8 g128 sym"), ({"weight_dtype": "bf16"}, "bf16"), ({"override": {"v.*": "int4"}}, "int4 g128 sym")],
)
def test_a_tower_gets_8_bits_unless_an_override_names_it(tmp_path, out, options, expected):
    qwen_vl.write(tmp_path, "qwen3_vl")
    formats = formats_of(nspeed.quantize_model(tmp_path, out, method="rtn", **options))
    assert {form.label for name, form in formats.items() if name.startswith("v.blk") and "ffn_up" in name} == {
        expected,
        "f32",  # The biases.
    }
    assert formats["blk.0.ffn_up"].label == options.get("weight_dtype", "int4 g128 sym")
