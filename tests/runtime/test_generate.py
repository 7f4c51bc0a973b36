import json
import shutil

import numpy as np
import pytest
import torch
import transformers

import nspeed
from support.models.checkpoints import reference_model, tiny_checkpoint
from support.models.tokenizer_folders import tokenizer_folder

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


@pytest.mark.parametrize("mode", [{}, {"do_sample": True}, {"num_beams": 2}, {"draft": "lookup"}])
def test_any_eos_id_ends_any_row_at_its_own_time(model, mode):
    ends = [40, 41, 42]
    for turn in range(3):
        scripts = {5 + row: [*[9] * row, ends[(row + turn) % 3], 9, 9, 9] for row in range(3)}

        def follow_script(ids, scores, scripts=scripts):
            return np.where(np.arange(len(scores)) == scripts[ids[0]][len(ids) - 1], scores, -np.inf)

        results = model.generate([[5], [6], [7]], eos_token_id=ends, logits_processor=follow_script, **mode)
        assert [result.token_ids for result in results] == [script[:-3] for script in scripts.values()]
        assert {result.finish_reason for result in results} == {"eos"}


@pytest.mark.parametrize("rows", [300, 2000])
def test_the_embedding_may_have_fewer_or_more_rows_than_the_tokenizer_has_tokens(tmp_path, rows):
    folder = tiny_checkpoint(tmp_path, vocab_size=rows)
    original = transformers.AutoTokenizer.from_pretrained(folder)
    with nspeed.load(folder, threads=1) as model:
        result = model.generate("Hi", max_new_tokens=20)
        assert result.token_ids == reference_tokens(folder, original.encode("Hi"), max_new_tokens=20)
        assert result.text == original.decode(result.token_ids, skip_special_tokens=True)
        if rows > len(original):
            assert max(result.token_ids) >= len(original)
        else:
            with pytest.raises(nspeed.InputError, match="outside the model's vocabulary, which runs from 0 to 299"):
                model.generate(original.decode([len(original) - 1]))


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


def test_empty_text_is_an_error_without_a_bos_token(model):
    model.tokenizer.bos_token_id = None
    with pytest.raises(nspeed.InputError, match="empty"):
        model.generate("")


def test_bos_is_never_added_to_ids_or_to_a_chat_whose_template_has_none(tmp_path):
    folder = tokenizer_folder(tiny_checkpoint(tmp_path, vocab_size=500))
    (folder / "chat_template.jinja").write_text("{% for message in messages %}{{ message.content }}{% endfor %}")
    original, chat = transformers.AutoTokenizer.from_pretrained(folder), [{"role": "user", "content": "a fox"}]
    bare = original.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)
    assert original.encode("a fox") == [original.bos_token_id, *bare]
    with nspeed.load(folder, threads=1) as model:
        for result in model.generate([chat, bare], max_new_tokens=3, eos_token_id=[]):
            assert result.prompt_token_ids == bare
            assert result.token_ids == reference_tokens(folder, bare, max_new_tokens=3)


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
