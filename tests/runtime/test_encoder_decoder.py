"""An encoder reads each prompt once, and every kind of search then runs on the decoder."""

import numpy as np
import pytest
import torch
import transformers

import nspeed
from nspeed.convert.models.t5 import relative_buckets
from support.commands import assert_refused, ns_json, ns_ok
from support.conversion import edited_tensors
from support.models.encoder_decoders import START, Seq2SeqOracle, write_t5

RANDOM = np.random.default_rng(0)
# The last two reach into a second span of attention.
PROMPTS = [RANDOM.integers(8, 256, length).tolist() for length in (1, 7, 33, 257, 300)]
PROMPT = PROMPTS[2]
TWELVE = {"max_new_tokens": 12, "min_new_tokens": 12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_t5(
        tmp_path_factory.mktemp("t5"), feed_forward_proj="gated-gelu", tie_word_embeddings=False, own_head=True
    )


@pytest.fixture(scope="module")
def path(folder):
    return nspeed.convert_model(folder, folder / "f32.gguf")


@pytest.fixture(scope="module")
def oracle(folder):
    return Seq2SeqOracle.load(folder)


@pytest.fixture
def model(path):
    with nspeed.load(path, threads=1) as model:
        yield model
        assert model.engine.pages.pages_in_use == model.engine.encoder.pages.pages_in_use == 0


@pytest.mark.parametrize(("count", "reach"), [(32, 128), (32, 256), (64, 128), (10, 12), (33, 100)])
@pytest.mark.parametrize("causal", [False, True])
def test_buckets_are_those_of_transformers(count, reach, causal):
    bucket = transformers.models.t5.modeling_t5.T5Attention._relative_position_bucket
    expected = bucket(torch.arange(-reach - 9, reach + 10), not causal, count, reach)
    assert np.pad(relative_buckets(count, reach, causal=causal), 9, "edge").tolist() == expected.tolist()


@pytest.mark.parametrize("isa", nspeed._native.available_isas())
def test_long_inputs_match_transformers_whatever_the_threads_and_chunks(path, oracle, isa, monkeypatch):
    monkeypatch.setenv("NSPEED_ISA", isa)
    with nspeed.load(path, threads=1) as one, nspeed.load(path, threads=3, prompt_chunk=7) as other:
        found = oracle.our_logits(one, PROMPTS[-1])
        np.testing.assert_array_equal(oracle.our_logits(other, PROMPTS[-1]), found)
    np.testing.assert_allclose(found, oracle.logits(PROMPTS[-1]), rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "search",
    [
        {},
        {"num_beams": 3},
        {"penalty_alpha": 0.6, "top_k": 3},
        {"do_sample": True, "seed": 1, "num_return_sequences": 2},
    ],
)
def test_a_batch_gives_what_each_prompt_gives_alone(model, search):
    def outcome(result):
        return [(one.token_ids, one.logprobs) for one in result.sequences]

    options = {"max_new_tokens": 6, "logprobs": True, **search}
    together = model.generate(PROMPTS, **options)
    assert [one.prompt_token_ids for one in together] == PROMPTS
    assert list(map(outcome, together)) == [outcome(model.generate(prompt, **options)) for prompt in PROMPTS]


@pytest.mark.parametrize(
    "options", [{"max_length": 9, "min_length": 9}, {"repetition_penalty": 3.0, "no_repeat_ngram_size": 1, **TWELVE}]
)
def test_options_count_the_decoder_s_tokens_as_in_transformers(model, oracle, options):
    assert model.generate(PROMPTS[-1], **options).token_ids == oracle.greedy(PROMPTS[-1], **options)


def test_beams_share_one_copy_of_the_source(model):
    seen = set()

    def watch(_ids, _scores):
        seen.add(model.engine.encoder.pages.pages_in_use)

    model.generate(PROMPT, num_beams=4, logits_processor=[watch], **TWELVE)
    assert seen == {2}


def test_streams_speculation_and_embeddings_give_the_same_answer(model, oracle):
    expected = model.generate(PROMPT, max_new_tokens=40)
    assert "".join(model.stream(PROMPT, max_new_tokens=40)) == expected.text
    guessed = model.generate(PROMPT, max_new_tokens=40, draft="lookup")
    assert guessed.token_ids == expected.token_ids
    assert guessed.timings.drafted_tokens
    rows = oracle.reference.shared.weight[PROMPT]
    assert model.generate(inputs_embeds=rows, max_new_tokens=40).token_ids == expected.token_ids
    with model.stream(PROMPT, **TWELVE) as abandoned:
        next(abandoned)


def test_the_prompt_and_the_answer_each_have_the_whole_context(path):
    with nspeed.load(path, threads=1, context_length=len(PROMPT)) as model:
        full = model.generate(PROMPT, max_new_tokens=50, min_new_tokens=50)
        assert (len(full.token_ids), full.finish_reason) == (len(PROMPT), "context")
        shifted = model.generate(PROMPT, max_new_tokens=50, min_new_tokens=50, keep=0).token_ids
        kept = [START, *shifted[len(PROMPT) // 2 : -1]]
        assert model.logits(PROMPT, decoder_input_ids=kept[:18])[-1, 1:].argmax() + 1 == shifted[len(PROMPT)]
        with pytest.raises(nspeed.Error, match="context holds 33"):
            model.generate([*PROMPT, 9])


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.logits(PROMPT), "decoder_input_ids"),
        (lambda model: model.logits(PROMPT, decoder_input_ids=5), "Expected a list of token ids"),
        (lambda model: model.generate(PROMPT, prompt_logprobs=True), "no prompt_logprobs"),
        (lambda model: model.generate(PROMPT, draft=model), "draft model"),
        (lambda model: nspeed.load(model.path, prefix_cache=100), "cannot reuse a prefix"),
    ],
)
def test_what_cannot_apply_is_explained(model, call, words):
    with pytest.raises(nspeed.Error, match=words):
        call(model)


def test_commands_run_it_or_say_why_not(model, path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = ns_json("run", "-m", path, "-p", "Once upon a time", "-n", 5, "--num_beams", 2, "-t", 1)["results"][0]
    assert found["token_ids"] == model.generate("Once upon a time", max_new_tokens=5, num_beams=2).token_ids
    (text := tmp_path / "text.txt").write_text("Once upon a time " * 50)
    assert_refused(["perplexity", "-m", path, "--dataset", text], 1, "no perplexity")
    assert_refused(["bench", "-m", path, "-p", 4, "-n", 2], 1, "encoder-decoder")


def test_verify_compares_the_decoder_s_logits(folder, tmp_path):
    assert "Logits: ok" in ns_ok("convert", folder, "--outfile", tmp_path / "f32.gguf", "--verify").output


def test_embeddings_that_differ_between_the_stacks_are_refused(tmp_path):
    with edited_tensors(write_t5(tmp_path)) as tensors:
        tensors["decoder.embed_tokens.weight"] = tensors["shared.weight"] + 1
    with pytest.raises(nspeed.Error, match=r"decoder\.embed_tokens\.weight differ"):
        nspeed.convert_model(tmp_path, tmp_path / "f32.gguf")
