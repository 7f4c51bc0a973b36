"""Models whose special tokens decide what is attended to: a prompt that sees itself, and documents that do not."""

import numpy as np
import pytest

import nspeed
from support.models.published_passes import chatglm1_oracle, write_chatglm1, write_yuan, yuan_oracle

MASK, GMASK, BOS = 3, 4, 5
TEXT = np.random.default_rng(0).integers(8, 256, 340).tolist()
PROMPT = [*TEXT[:40], GMASK, BOS]
EIGHT = {"max_new_tokens": 8, "min_new_tokens": 8, "logprobs": True}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    folder = write_chatglm1(tmp_path_factory.mktemp("chatglm1"), mask=MASK, gmask=GMASK, bos=BOS)
    return nspeed.convert_model(folder, folder / "f32.gguf")


def assert_matches_in_any_chunks(path, oracle, ids):
    with nspeed.load(path, threads=1) as one, nspeed.load(path, threads=3, prompt_chunk=7) as other:
        found = one.logits(ids)
        np.testing.assert_array_equal(other.logits(ids), found)
        assert other.generate(ids, **EIGHT).logprobs == one.generate(ids, **EIGHT).logprobs
    np.testing.assert_allclose(found, oracle.logits(ids), rtol=0, atol=1e-4)


def test_a_prefix_longer_than_a_chunk_and_a_span_is_run_whole(path):
    assert_matches_in_any_chunks(path, chatglm1_oracle(path.parent), [*TEXT[:300], GMASK, BOS, *TEXT[300:]])


def test_documents_do_not_see_each_other(tmp_path):
    path = nspeed.convert_model(write_yuan(tmp_path), tmp_path / "f32.gguf")
    ids = [0, *TEXT[:20], 0, 0, *TEXT[20:260], 0, *TEXT[260:]]
    assert_matches_in_any_chunks(path, yuan_oracle(tmp_path), ids)


def test_only_a_whole_prefix_is_reused(path):
    other, longer = [*TEXT[:41], GMASK, BOS], [*PROMPT, 9, 10]
    with nspeed.load(path, threads=1) as model, nspeed.load(path, threads=1, prefix_cache=False) as fresh:
        results = [model.generate(prompt, **EIGHT) for prompt in (PROMPT, other, PROMPT, longer)]
        expected = fresh.generate([PROMPT, other, PROMPT, longer], **EIGHT)
    assert [one.timings.reused_tokens for one in results] == [0, 0, 0, len(PROMPT)]
    assert [one.logprobs for one in results] == [one.logprobs for one in expected]


def test_a_shift_of_the_context_keeps_the_prefix(path):
    with nspeed.load(path, threads=1, context_length=len(PROMPT) + 10) as model:
        new = model.generate(PROMPT, max_new_tokens=12, min_new_tokens=12, keep=0).token_ids
    assert chatglm1_oracle(path.parent).logits(PROMPT + new[5:11])[-1, 1:].argmax() + 1 == new[11]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: model.generate(TEXT[:9]), "mask token"),
        (lambda model: model.logits([9, BOS, GMASK]), "mask token"),
        (lambda model: model.generate(PROMPT, prompt_logprobs=True), "no prompt_logprobs"),
        (lambda model: model.generate(inputs_embeds=np.ones((3, 64))), "inputs_embeds lacks"),
        (lambda model: model.logits(PROMPT, decoder_input_ids=[1]), "no encoder"),
    ],
)
def test_what_cannot_apply_is_explained(path, call, words):
    with nspeed.load(path, threads=1) as model, pytest.raises(nspeed.Error, match=words):
        call(model)
