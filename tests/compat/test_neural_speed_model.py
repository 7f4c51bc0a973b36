import numpy as np
import pytest
import torch
import transformers

import nspeed
from nspeed.compat import Model
from support.models.checkpoints import reference_logits, reference_model, tiny_checkpoint

PROMPT = [40, 41, 42, 43, 44]
INPUT = torch.tensor([PROMPT])
PAD = 2


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("compat") / "tiny", max_position_embeddings=2048)


@pytest.fixture(scope="module")
def f32_file(checkpoint):
    return nspeed.convert_model(checkpoint, checkpoint.parent / "ne-f32.bin")


@pytest.fixture(scope="module")
def expected(checkpoint):
    reference = reference_model(checkpoint)
    return lambda ids, count, **options: reference.generate(torch.tensor([ids]), max_new_tokens=count, **options)[
        0
    ].tolist()


@pytest.fixture
def model(f32_file):
    model = Model()
    model.init_from_bin("llama", f32_file, threads=1)
    return model


class Recorder:
    def __init__(self):
        self.calls = []

    def put(self, tensor):
        self.calls.append(tensor.tolist())

    def end(self):
        self.calls.append("end")


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.5}, {"num_beams": 3, "length_penalty": 2.0}])
def test_it_returns_transformers_ids_prompt_included(model, expected, options):
    wanted = expected(PROMPT, 30, **options)
    assert model.generate(INPUT, max_new_tokens=30, top_k=5, seed=1, max_request_num=4, **options) == [wanted]
    assert model.generate(PROMPT, max_new_tokens=30, ignore_prompt=True, **options) == [wanted[len(PROMPT) :]]


def test_sampling_has_neural_speeds_defaults(model, f32_file):
    options = {"do_sample": True, "seed": 7, "max_new_tokens": 60}
    with nspeed.load(f32_file, threads=1) as plain:
        new = plain.generate(PROMPT, repetition_penalty=1.1, top_k=40, top_p=0.95, temperature=0.8, **options).token_ids
    assert model.generate(INPUT, **options) == [PROMPT + new]


def test_options_at_load_are_defaults_and_do_not_freeze(model, f32_file, expected):
    model.init_from_bin("llama", f32_file, threads=1, max_new_tokens=3)
    assert model.generate(INPUT, max_new_tokens=6, n_batch=2) == [expected(PROMPT, 6)]
    assert model.generate(INPUT) == [expected(PROMPT, 3)]


def test_a_streamer_gets_the_prompt_then_each_token_up_to_the_eos(model, expected):
    new = expected(PROMPT, 4)[len(PROMPT) :]
    new = new[: new.index(new[-1]) + 1]
    model.generate(INPUT, streamer := Recorder(), eos_token_id=new[-1])
    assert streamer.calls == [[PROMPT], *([[token]] for token in new), "end"]
    assert model.is_token_end()
    model.generate(INPUT, max_new_tokens=1)
    assert not model.is_token_end()


@pytest.mark.parametrize("ignore_prompt", [False, True])
def test_transformers_streamer_prints_the_reply(model, checkpoint, expected, capsys, ignore_prompt):
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    streamer = transformers.TextStreamer(tokenizer, skip_prompt=True)
    model.generate(INPUT, streamer=streamer, max_new_tokens=5, ignore_prompt=ignore_prompt)
    assert capsys.readouterr().out == tokenizer.decode(expected(PROMPT, 5)[len(PROMPT) :]) + "\n"


def test_transformers_criteria_and_processors_work(model, expected):
    hooks = {
        "stopping_criteria": transformers.StoppingCriteriaList([transformers.MaxLengthCriteria(25)]),
        "logits_processor": transformers.LogitsProcessorList([transformers.NoRepeatNGramLogitsProcessor(1)]),
    }
    (ids,) = model.generate(INPUT, **hooks)
    assert (len(ids), ids) == (25, expected(PROMPT, 99, **hooks))


def test_an_interactive_call_goes_on_from_the_last_and_returns_the_reply(model, expected):
    (first,) = model.generate(INPUT, interactive=True, max_new_tokens=4)
    (second,) = model.generate(torch.tensor([[50, 51]]), interactive=True, max_new_tokens=4)
    assert (first, second) == (expected(PROMPT, 4), expected([*first, 50, 51], 4)[-4:])
    model.reset_kv_cache()
    assert model.generate(INPUT, interactive=True, max_new_tokens=4) == [first]


def test_a_full_context_keeps_n_keep_and_the_latest_tokens(model, expected, checkpoint):
    (ids,) = model.generate(INPUT, ctx_size=16, n_keep=2, max_new_tokens=40, min_new_tokens=40)
    assert (len(ids), ids[:17]) == (45, expected(PROMPT, 12))
    logits = model(torch.tensor([[50, 51]]))
    np.testing.assert_allclose(logits[0, 0], reference_logits(checkpoint, [*ids[:2], *ids[-6:], 50, 51])[-1], atol=1e-4)


def test_the_context_is_1024_until_it_is_raised(model):
    with pytest.raises(nspeed.InputError, match="1024"):
        model([5] * 1025)
    assert model([5] * 1025, ctx_size=1100).shape == (1, 1, 320)


@pytest.mark.parametrize(
    ("short", "options"),
    [
        ([PAD] * 3 + [50, 51], {"pad_token": PAD}),
        ([50, 51] + [PAD] * 3, {"pad_token": PAD, "padding_side": "right"}),
        ([0, 0, 0, 50, 51], {}),
        ([9, 9, 9, 50, 51], {"attention_mask": torch.tensor([[1] * 5, [0, 0, 0, 1, 1]])}),
    ],
)
def test_padding_changes_no_output(model, expected, checkpoint, short, options):
    batch = torch.tensor([PROMPT, short])
    assert model.generate(batch, max_new_tokens=4, **options) == [
        expected(PROMPT, 4),
        short + expected([50, 51], 4)[2:],
    ]
    logits = model(batch, reinit=True, logits_all=True, **options)
    real = np.isin(short, [50, 51])
    np.testing.assert_allclose(logits[1, real], reference_logits(checkpoint, [50, 51]), atol=1e-4)
    assert np.isneginf(logits[1, ~real]).all()


def test_rows_that_end_early_are_filled_with_the_pad_token(model, expected):
    eos = expected(PROMPT, 1)[-1]
    first, second = model.generate([PROMPT, [9, 8, 7, 6, 5]], max_new_tokens=3, pad_token=PAD, eos_token_id=eos)
    assert (first, second) == ([*PROMPT, eos, PAD, PAD], expected([9, 8, 7, 6, 5], 3))


def test_logits_go_on_from_earlier_calls_until_reinit(model, checkpoint):
    wanted = reference_logits(checkpoint, PROMPT)
    np.testing.assert_allclose(model(INPUT[:, :3]), wanted[None, 2:3], atol=1e-4)
    np.testing.assert_allclose(model(INPUT[:, 3:], logits_all=True, n_batch=1), wanted[None, 3:], atol=1e-4)
    np.testing.assert_allclose(model(INPUT, reinit=True, logits_all=True), wanted[None], atol=1e-4)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"group_size": 32, "scale_dtype": "fp32"}),
        ({"weight_dtype": "fp8"}, {"weight_dtype": "fp8", "group_size": 32, "scale_dtype": "fp32"}),
        ({"use_ggml": True}, {"precision": "q4_0"}),
    ],
)
def test_init_and_quant_model_quantize_with_neural_speeds_defaults(checkpoint, f32_file, tmp_path, theirs, ours):
    with nspeed.load(nspeed.quantize_model(f32_file, tmp_path / "ours.gguf", method="rtn", **ours), threads=1) as plain:
        wanted = plain.logits(PROMPT)[None]
    model = Model()
    model.init(str(checkpoint), **theirs)
    np.testing.assert_array_equal(model(INPUT, logits_all=True, threads=1), wanted)
    model.quant_model("llama", f32_file, tmp_path / "ne-q.bin", **theirs)
    model.init_from_bin("llama", tmp_path / "ne-q.bin", threads=1)
    np.testing.assert_array_equal(model(INPUT, logits_all=True), wanted)


def test_init_gives_each_checkpoint_its_own_file_once(checkpoint, tmp_path, expected, monkeypatch):
    first, again, other = Model(), Model(), Model()
    first.init(checkpoint)
    other.init(tiny_checkpoint(tmp_path / "tiny", seed=1))
    monkeypatch.setattr("nspeed.compat.loading.quantize_model", lambda *_, **__: pytest.fail("quantized again"))
    again.init(checkpoint)
    assert first.bin_file == again.bin_file != other.bin_file
    first.init(checkpoint, use_quant=False)
    assert first.generate(INPUT, max_new_tokens=5, threads=1) == [expected(PROMPT, 5)]


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda model: Model().generate(INPUT), "init"),
        (lambda model: model.init("a/b", model_hub="modelscope"), "model_hub"),
        (lambda model: model.generate(INPUT, max_new_token=3), "'max_new_token' is not an option"),
        (lambda model: model.generate(INPUT, Recorder(), num_beams=2), "streamer"),
        (lambda model: model.generate(INPUT, num_beams=2, num_return_sequences=2), "nspeed.load"),
        (lambda model: model.generate("Hello"), "input_ids"),
        (lambda model: model.generate(INPUT.float()), "whole numbers"),
        (lambda model: model.generate([[9999]]), "vocabulary"),
        (lambda model: (model(INPUT), model([[5], [6]])), "reset_kv_cache"),
    ],
)
def test_mistakes_are_explained(model, call, words):
    with pytest.raises(nspeed.Error, match=words):
        call(model)
