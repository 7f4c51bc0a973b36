import json
import re

import gguf
import numpy as np
import pytest
import transformers

import nspeed
from support.commands import assert_refused, ns_json, ns_ok, run_and_list_imports
from support.conversion import TOKENS
from support.models.checkpoints import TRAINING_TEXT, reference_logits, reference_model, tiny_checkpoint
from support.models.tokenizer_folders import tokenizer_folder
from support.weights.foreign_files import foreign_file, stored_as
from support.weights.ggml_data import dequantized, random_blocks

CHAT = [{"role": "user", "content": "Hello, said the fox."}]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("tiny"))


def logits(path, **options):
    with nspeed.load(path, **{"threads": 1, "memory_dtype": "f32", **options}) as model:
        return model.logits(TOKENS)


def assert_runs_as(path, checkpoint):
    np.testing.assert_allclose(logits(path), reference_logits(checkpoint, TOKENS), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {"rope_theta": 500.0}),
        ("llama", {"tie_word_embeddings": True}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("gpt2", {}),
        # llama.cpp's files do not name the activation, and its GELU is the tanh form.
        ("gpt_neox", {"hidden_act": "gelu_new"}),
        ("gpt_neox", {"hidden_act": "gelu_new", "use_parallel_residual": False}),
    ],
)
def test_logits_are_those_of_transformers(tmp_path, model_type, config):
    folder = tiny_checkpoint(tmp_path, model_type, **config)
    assert_runs_as(foreign_file(tmp_path / "a.gguf", folder), folder)


def test_llama_3_rope_comes_from_its_tensor_of_factors(tmp_path):
    rope = {"rope_type": "llama3", "rope_theta": 10000.0, "factor": 8.0, "original_max_position_embeddings": 16}
    folder = tiny_checkpoint(tmp_path, rope_parameters=rope | {"low_freq_factor": 1.0, "high_freq_factor": 4.0})
    plain = 10000.0 ** -(np.arange(8) / 8)
    factors = (plain / reference_model(folder).model.rotary_emb.inv_freq.numpy()).astype(np.float32)
    path = foreign_file(tmp_path / "a.gguf", folder, edit=lambda w: w.add_tensor("rope_freqs.weight", factors))
    assert_runs_as(path, folder)


@pytest.mark.parametrize("kind", ["linear", "yarn"])
def test_rope_scaling_comes_from_the_keys(tmp_path, kind):
    original = {"original_max_position_embeddings": 128} if kind == "yarn" else {}
    folder = tiny_checkpoint(
        tmp_path, rope_parameters={"rope_type": kind, "rope_theta": 1e4, "factor": 4.0, **original}
    )

    def edit(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
        writer.add_rope_scaling_factor(4.0)
        if original:
            writer.add_rope_scaling_orig_ctx_len(128)

    assert_runs_as(foreign_file(tmp_path / "a.gguf", folder, edit=edit), folder)


def test_text_chats_and_endings_come_from_the_vocabulary(checkpoint, tmp_path):
    original = transformers.AutoTokenizer.from_pretrained(checkpoint)
    with nspeed.load(foreign_file(tmp_path / "a.gguf", checkpoint), threads=1) as model:
        assert model.tokenizer.encode(TRAINING_TEXT) == original.encode(TRAINING_TEXT)
        expected = original.apply_chat_template(CHAT, add_generation_prompt=True)["input_ids"]
        assert model.tokenizer.encode_chat(CHAT) == expected
        assert model.tokenizer.eos_token_ids == tuple(original.convert_tokens_to_ids(["<|endoftext|>", "<|im_end|>"]))


@pytest.mark.parametrize("pre", ["new-kind", None])
@pytest.mark.parametrize("source", ["", "tokenizer.json"])
def test_an_unknown_pre_tokenizer_needs_the_original(checkpoint, tmp_path, pre, source):
    path = foreign_file(tmp_path / "a.gguf", checkpoint, pre=pre)
    with pytest.raises(nspeed.Error, match=r"pre-tokenizer.*--tokenizer"):
        nspeed.load(path, threads=1)
    original = transformers.AutoTokenizer.from_pretrained(checkpoint)
    with nspeed.load(path, threads=1, tokenizer=checkpoint / source) as model:
        assert model.tokenizer.encode(TRAINING_TEXT) == original.encode(TRAINING_TEXT)
        assert model.tokenizer.eos_token_ids == (0, 2)


def test_a_quantized_file_runs_close_to_its_checkpoint_on_any_number_of_threads(checkpoint, tmp_path):
    path = foreign_file(tmp_path / "a.gguf", checkpoint, store=stored_as("Q8_0"))
    expected = reference_logits(checkpoint, TOKENS)
    assert np.linalg.norm(logits(path) - expected) < 0.1 * np.linalg.norm(expected)
    np.testing.assert_array_equal(logits(path, threads=2), logits(path))


def test_a_mix_of_k_types_runs_as_its_decoded_values_do(tmp_path):
    folder = tiny_checkpoint(tmp_path, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    # As in a Q4_K_M, the matrices that read one input differ in type.
    names = ["Q4_K", "Q4_K", "Q5_K", "Q6_K", "Q2_K", "Q3_K", "IQ4_XS", "Q6_K", "Q6_K"]

    def file(path, decode):
        kinds = enumerate(names)

        def store(values):
            seed, name = next(kinds)
            data = random_blocks(name, *values.shape, seed=seed, largest=0.15)
            return (dequantized(name, data), None) if decode else (data, gguf.GGMLQuantizationType[name])

        return foreign_file(path, folder, store=store)

    found, expected = logits(file(tmp_path / "k.gguf", False)), logits(file(tmp_path / "f32.gguf", True))
    assert np.linalg.norm(found - expected) < 0.03 * np.linalg.norm(expected)  # Only the activations are rounded.


def test_a_file_cut_anywhere_is_refused(checkpoint, tmp_path):
    path = foreign_file(tmp_path / "a.gguf", checkpoint, store=stored_as("Q4_0"))
    data = path.read_bytes()
    for size in np.geomspace(1, len(data) - 1, 60).astype(int):
        path.write_bytes(data[:size])
        with pytest.raises(nspeed.Error, match="is cut short"):
            nspeed.load(path, threads=1)


def test_a_token_id_beyond_the_vocabulary_is_refused(checkpoint, tmp_path):
    path = foreign_file(tmp_path / "a.gguf", checkpoint, store=stored_as("Q4_0"))
    with nspeed.load(path, threads=1) as model, pytest.raises(nspeed.Error, match="320"):
        model.logits([1, 320])


def test_ns_run_gives_the_tokens_of_transformers_without_slow_imports(checkpoint, tmp_path):
    foreign_file(tmp_path / "a.gguf", checkpoint, split_max_tensors=11)
    path = tmp_path / "a-00001-of-00002.gguf"
    output, imported = run_and_list_imports("run", "-m", path, "-p", "Once upon", "-n", 8, "-t", 1, "--json")
    (result,) = json.loads(output)["results"]
    prompt, new = result["prompt_token_ids"], result["token_ids"]
    assert reference_logits(checkpoint, prompt + new).argmax(1)[len(prompt) - 1 : -1].tolist() == new
    assert not imported & {"gguf", "huggingface_hub", "torch", "transformers"}


def test_ns_run_gives_its_tokenizer_to_the_draft_too(checkpoint, tmp_path):
    path = foreign_file(tmp_path / "a.gguf", checkpoint, pre="unheard-of")
    report = ns_json("run", "-m", path, "--draft", path, "--tokenizer", checkpoint, "-p", "Once", "-n", 8, "-t", 1)
    assert report["timings_by_prompt"][0]["accepted_tokens"] > 0


def test_ns_quantize_reads_a_split_f16_file(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    foreign_file(tmp_path / "a-f16.gguf", checkpoint, store=stored_as("F16"), split_max_tensors=11)
    first, second = "a-f16-00001-of-00002.gguf", "a-f16-00002-of-00002.gguf"
    assert_refused(["quantize", first, "--out_file", second], 1, "would overwrite the input")
    assert re.match(r"Wrote a-int4-g128\.gguf", ns_ok("quantize", first, "--nthread", 1, "--method", "rtn").stdout)
    ours = nspeed.quantize_model(
        nspeed.convert_model(checkpoint, "b.gguf", outtype="f16"), "b-int4.gguf", method="rtn", threads=1
    )
    np.testing.assert_array_equal(logits("a-int4-g128.gguf"), logits(ours))


def test_ns_quantize_refuses_a_quantized_file(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = foreign_file(tmp_path / "a.gguf", checkpoint, store=stored_as("Q8_0"))
    assert_refused(["quantize", path], 1, "already quantized")


def test_a_given_tokenizer_is_checked_against_a_file_of_ours_too(checkpoint, tmp_path):
    path = nspeed.convert_model(checkpoint, tmp_path / "a.gguf")
    with nspeed.load(path, threads=1) as own, nspeed.load(path, threads=1, tokenizer=checkpoint) as given:
        assert given.tokenizer.encode_chat(CHAT) == own.tokenizer.encode_chat(CHAT)
    with pytest.raises(nspeed.Error, match="does not match the model file"):
        nspeed.load(path, threads=1, tokenizer=tokenizer_folder(tmp_path / "other"))
    with pytest.raises(nspeed.Error, match="must be a hub id"):
        nspeed.load(path, threads=1, tokenizer=5)


def test_ns_bench_measures_a_split_file_whose_tokenizer_is_unknown(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "nspeed.tools.bench.run.measure_limits", lambda threads: {"read_gb_s": 30.0, "int8_gops": 900.0}
    )
    foreign_file(tmp_path / "a.gguf", checkpoint, store=stored_as("Q4_0"), pre="new-kind", split_max_tensors=11)
    parts = sorted(tmp_path.glob("a-*.gguf"))
    (row,) = ns_json("bench", "-m", parts[0], "-p", 8, "-n", 2, "-t", 1, "--num_iter", 1)["results"]
    assert row["file_mb"] == sum(part.stat().st_size for part in parts) / 1e6
    assert row["decode_tokens_s"] > 0
