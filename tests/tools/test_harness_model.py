"""The oracle is the harness's own class for transformers, on the same checkpoint."""

import json
import random

import numpy as np
import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM

import nspeed
from nspeed.tools.harness import HarnessModel
from nspeed.tools.likelihood import likelihoods
from support.models.checkpoints import TRAINING_TEXT, reference_logits, tiny_checkpoint

CONTEXT = 48


def requests(*arguments):
    return [Instance("loglikelihood", {}, args, index) for index, args in enumerate(arguments)]


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("harness"), max_position_embeddings=CONTEXT)


@pytest.fixture(scope="module")
def ours(checkpoint):
    path = nspeed.convert_model(checkpoint, checkpoint / "model.gguf")
    return get_model("nspeed").create_from_arg_string(
        f"pretrained={path},threads=1,prompt_chunk=16", {"batch_size": "3"}
    )


@pytest.fixture(scope="module")
def theirs(checkpoint):
    return HFLM(str(checkpoint), device="cpu", dtype="float32")


def test_log_likelihoods_equal_those_of_transformers(ours, theirs):
    best = ours.model.generate("The quick", max_new_tokens=1).text
    asked = requests(
        *((context, ending) for context in ("Once upon a", "Once upon a time ") for ending in (" time", " lazy dog")),
        ("", "Hello, said the user"),
        ("The quick", best),
        (TRAINING_TEXT, " Then the fox"),
        (TRAINING_TEXT, " The"),
        ("Hello", TRAINING_TEXT[:60]),
        ("Once upon a", " time"),
    )
    found, expected = ours.loglikelihood(asked), theirs.loglikelihood(asked)
    np.testing.assert_allclose([one[0] for one in found], [one[0] for one in expected], atol=2e-4)
    assert [one[1] for one in found] == [one[1] for one in expected]


@pytest.mark.parametrize("bos", [None, "<|im_start|>"])
def test_the_prefix_token_is_the_tokenizers_and_only_generation_follows_the_models_settings(tmp_path, bos):
    folder = tiny_checkpoint(tmp_path, max_position_embeddings=CONTEXT, bos_token_id=7, eos_token_id=8)
    for name, changes in (
        ("tokenizer_config.json", {"bos_token": bos, "eos_token": "<|im_end|>"}),
        ("generation_config.json", {"repetition_penalty": 0.2}),
    ):
        (folder / name).write_text(json.dumps(json.loads((folder / name).read_text()) | changes))
    ours = HarnessModel(nspeed.convert_model(folder, folder / "model.gguf"), threads=1)
    theirs = HFLM(str(folder), device="cpu", dtype="float32")
    assert (ours.prefix_token_id, ours.eot_token_id) == (theirs.prefix_token_id, theirs.eot_token_id)
    assert ours.prefix_token_id == (1 if bos else 2)
    asked = requests(("Once upon a time upon a time",))
    np.testing.assert_allclose(ours.loglikelihood_rolling(asked), theirs.loglikelihood_rolling(asked), rtol=1e-5)
    asked = requests(("Once upon", {"until": [], "max_gen_toks": 8}))
    assert ours.generate_until(asked) == theirs.generate_until(asked)


def test_only_the_models_own_continuation_is_greedy(ours):
    own = ours.model.generate([5, 6, 7], max_new_tokens=4, min_new_tokens=4).token_ids
    scores = likelihoods(ours.model.engine, [([5, 6, 7], own), ([5, 6, 7], [*own[:3], own[3] ^ 1]), ([5], [])])
    assert [score.greedy for score in scores] == [True, False, True]
    assert scores[2].logprob == 0


def test_a_long_text_is_scored_in_the_same_windows(ours, theirs):
    asked = requests((TRAINING_TEXT,), ("Hi",), (TRAINING_TEXT[:90] * 3,))
    np.testing.assert_allclose(ours.loglikelihood_rolling(asked), theirs.loglikelihood_rolling(asked), rtol=1e-5)


def test_generation_stops_where_transformers_does(ours, theirs):
    free = {"until": [], "max_gen_toks": 12}
    whole = theirs.generate_until(requests(("Once upon", free)))[0]
    stop = next(letter for letter in whole[3:] if letter.isascii())
    asked = requests(("Once upon", free), ("Once upon", free | {"until": [stop]}), (TRAINING_TEXT, free), ("A", free))
    found = ours.generate_until(asked)
    assert found == theirs.generate_until(asked)
    assert len(found[1]) < len(found[0])


def test_repeats_of_a_sampled_prompt_differ_and_follow_the_harness_seed(ours):
    asked = requests(*[("Once", {"until": [], "max_gen_toks": 8, "temperature": 1.0})] * 2)
    runs = []
    for _ in range(2):
        random.seed(0)
        runs.append(ours.generate_until(asked))
    assert runs[0] == runs[1]
    assert runs[0][0] != runs[0][1]


@pytest.mark.parametrize("generation_prompt", [True, False])
def test_a_chat_is_rendered_alike(ours, theirs, generation_prompt):
    chat = [{"role": "user", "content": "Two and two?"}, {"role": "assistant", "content": "Answer: "}]
    assert ours.apply_chat_template(chat, generation_prompt) == theirs.apply_chat_template(chat, generation_prompt)


def test_shared_contexts_run_once_and_examples_share_steps(ours, monkeypatch):
    engine, steps = ours.model.engine, []
    step = engine.step
    monkeypatch.setattr(engine, "step", lambda feeds: steps.append(feeds) or step(feeds))
    shots = list(range(10, 42))
    pairs = [([*shots, question], [answer, 9]) for question in range(50, 56) for answer in (3, 4, 5)]
    alone = likelihoods(engine, pairs, batch_size=1)
    assert sum(len(feed.token_ids) for feeds in steps for feed in feeds) == len(shots) + 6 + len(pairs)
    steps.clear()
    assert likelihoods(engine, pairs) == alone
    assert max(map(len, steps)) > 1
    ours.model.reset_cache()
    assert engine.pages.pages_in_use == 0


def test_rope_that_depends_on_the_length_sees_each_whole_input(tmp_path):
    factors = {"short_factor": [1.0] * 8, "long_factor": [3.0] * 8, "original_max_position_embeddings": 16}
    folder = tiny_checkpoint(tmp_path, rope_parameters={"rope_type": "longrope", "rope_theta": 1e4, **factors})
    context, endings = list(range(20, 34)), [[7, 8], [7, 8, 9, 10, 11]]
    with nspeed.load(folder, threads=1) as model:
        found = likelihoods(model.engine, [(context, ending) for ending in endings])
    for score, ending in zip(found, endings, strict=True):
        logits = reference_logits(folder, context + ending[:-1])[-len(ending) :]
        expected = logits[range(len(ending)), ending] - np.logaddexp.reduce(logits, axis=1)
        assert score.logprob == pytest.approx(expected.sum(), abs=2e-4)


def test_what_cannot_be_honoured_is_refused(ours):
    with pytest.raises(nspeed.InputError, match=f"context holds {CONTEXT}"):
        ours.loglikelihood(requests(("A", TRAINING_TEXT)))
    with pytest.raises(nspeed.InputError, match="256 new tokens"):
        ours.generate_until(requests(("A", {"until": ["."]})))
    with pytest.raises(nspeed.OptionError, match="typical_p"):
        ours.generate_until(requests(("A", {"max_gen_toks": 2, "typical_p": 0.5})))
    with pytest.raises(nspeed.OptionError, match="cuda"):
        HarnessModel(ours.model, device="cuda")
