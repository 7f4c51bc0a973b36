import json
import shutil

import numpy as np
import pytest
import torch

import nspeed
from support.checkpoints import reference_model

PROMPTS = ["Once upon a time", "The quick brown fox jumps over the lazy dog, " * 4, "Hi"]


def reference_tokens(checkpoint, ids, **options):
    return reference_model(checkpoint).generate(torch.tensor([ids]), do_sample=False, **options)[0, len(ids) :].tolist()


@pytest.mark.parametrize("prompt", PROMPTS)
def test_greedy_tokens_are_those_of_transformers(checkpoint, model, prompt):
    result = model.generate(prompt, max_new_tokens=40)
    assert result.prompt_token_ids == model.tokenizer.encode(prompt)
    assert result.token_ids == reference_tokens(checkpoint, result.prompt_token_ids, max_new_tokens=40)
    assert result.text == model.tokenizer.decode(result.token_ids, skip_special_tokens=True)


def test_a_batch_gives_each_prompt_its_own_result(int4_file):
    model = nspeed.load(int4_file, prompt_chunk=10, prefix_cache=False)
    prompts = [*PROMPTS, [{"role": "user", "content": "Hi"}], np.array([5, 6]), *([token] for token in range(3, 23))]
    alone = [model.generate(prompt, max_new_tokens=12).token_ids for prompt in prompts]
    assert [result.token_ids for result in model.generate(prompts, max_new_tokens=12)] == alone
    assert model.engine.pages.pages_in_use == 0


def test_a_stream_joins_to_the_whole_text(model):
    stream = model.stream(PROMPTS[0], max_new_tokens=50)
    assert stream.result is None
    assert "".join(stream) == stream.result.text == model.generate(PROMPTS[0], max_new_tokens=50).text


def test_a_dropped_stream_frees_its_pages(f32_file):
    model = nspeed.load(f32_file, prefix_cache=False)
    stream = model.stream(PROMPTS[0])
    next(stream)
    assert model.engine.pages.pages_in_use == 1
    del stream
    assert model.engine.pages.pages_in_use == 0


def test_each_listed_eos_id_ends_each_row(checkpoint, model, tmp_path):
    ends = [result.token_ids[4] for result in model.generate(PROMPTS, max_new_tokens=5)]
    assert len(set(ends)) > 1
    folder = shutil.copytree(checkpoint, tmp_path / "several")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    from_file = nspeed.load(nspeed.convert_model(folder, tmp_path / "several.gguf")).generate(PROMPTS)
    for results in (from_file, model.generate(PROMPTS, eos_token_id=ends)):
        for result in results:
            assert result.token_ids == reference_tokens(folder, result.prompt_token_ids, max_new_tokens=9)
            assert result.finish_reason == "eos"
            assert result.text == model.tokenizer.decode(result.token_ids[:-1], skip_special_tokens=True)


def test_a_stop_string_ends_the_text_before_it(model):
    whole = model.generate(PROMPTS[0], max_new_tokens=40).text
    stop = next(whole[at : at + 2] for at in range(8, len(whole)) if "\ufffd" not in whole[at : at + 2])
    result = model.generate(PROMPTS[0], max_new_tokens=40, stop_strings=stop)
    assert (result.text, result.finish_reason) == (whole[: whole.index(stop)], "stop")


@pytest.mark.parametrize(("length", "generated"), [(15, 2), (16, 1)])
def test_a_prompt_that_nearly_fills_the_context(checkpoint, f32_file, length, generated):
    ids = list(range(10, 10 + length))
    result = nspeed.load(f32_file, context_length=16).generate(ids, max_new_tokens=-1)
    assert result.token_ids == reference_tokens(checkpoint, ids, max_new_tokens=generated)
    assert result.finish_reason == "context"


def test_a_prompt_longer_than_the_context_is_an_error_at_once(f32_file):
    with pytest.raises(nspeed.InputError, match="17 tokens, and the context holds 16"):
        nspeed.load(f32_file, context_length=16).stream([1] * 17)


def test_empty_text_starts_from_the_bos_token(model):
    assert model.generate("", max_new_tokens=1).prompt_token_ids == [model.tokenizer.bos_token_id]


def test_options_apply_to_one_call(model):
    lengths = [len(model.generate([5], max_new_tokens=count, eos_token_id=[]).token_ids) for count in (3, 0, 7, None)]
    assert lengths == [3, 0, 7, 256]


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": 3}, {"max_new_tokens": -2}, {"max_new_tokens": "3"}, {"stop_strings": [""]}, {"eos_token_id": "x"}],
)
def test_a_bad_option_raises(model, options):
    with pytest.raises(nspeed.OptionError):
        model.generate("Hi", **options)


@pytest.mark.parametrize("prompt", [None, 3, b"Hi", [], [[]], [1, "a"], {"role": "user"}, [[[1]]], [999]])
def test_a_bad_prompt_raises(model, prompt):
    with pytest.raises(nspeed.InputError):
        model.generate(prompt)


@pytest.mark.parametrize("mode", [{}, {"num_beams": 3}, {"do_sample": True, "seed": 0}, {"penalty_alpha": 0.5}])
def test_embeddings_stand_in_for_their_tokens(f32_file, reference, mode):
    model = nspeed.load(f32_file, prompt_chunk=10)
    prompts = [[0] * 40, list(range(5, 30)), [7]]
    rows = [reference.get_input_embeddings()(torch.tensor(ids)) for ids in prompts]
    found = model.generate(inputs_embeds=rows, max_new_tokens=9, **mode)
    assert model.engine.pages.pages_in_use == 0
    expected = model.generate(prompts, max_new_tokens=9, **mode)
    assert [result.token_ids for result in found] == [result.token_ids for result in expected]
    with model.stream(inputs_embeds=rows[1].detach().numpy(), max_new_tokens=9, **mode) as stream:
        assert "".join(stream) == expected[1].text
    assert (stream.result.prompt_token_ids, stream.result.timings.reused_tokens) == ([], 0)


@pytest.mark.parametrize(
    "rows", [np.zeros((3, 71)), np.zeros(72), np.zeros((0, 72)), np.full((1, 72), np.nan), "x", []]
)
def test_bad_embeddings_raise(model, rows):
    with pytest.raises(nspeed.InputError):
        model.generate(inputs_embeds=rows)


@pytest.mark.parametrize("options", [{"prompt": "Hi"}, {"prompt_logprobs": True}])
def test_embeddings_exclude_what_needs_tokens(model, options):
    with pytest.raises(nspeed.OptionError, match="inputs_embeds"):
        model.generate(inputs_embeds=np.zeros((3, 72)), **options)


@pytest.mark.parametrize("mode", [{}, {"do_sample": True}, {"num_beams": 2}, {"penalty_alpha": 0.5}])
def test_logits_that_are_not_finite_raise(model, monkeypatch, mode):
    step = model.engine.step
    monkeypatch.setattr(model.engine, "step", lambda feeds, **rest: step(feeds, **rest) * np.nan)
    with pytest.raises(nspeed.ModelFileError, match="not finite"):
        model.generate("Hi", **mode)
