"""Stop sequences, and the caller's own processors and stopping rules."""

import numpy as np
import pytest
import torch

import nspeed
from support.generation import assert_beams_match, assert_no_page_is_held, reference_tokens


def forcing(prompt, tokens):
    def force(ids, logits):
        logits[tokens[len(ids) - len(prompt)]] = 1e4

    return {"logits_processor": force, "max_new_tokens": len(tokens)}


def test_characters_that_are_split_over_tokens_stream_whole(model):
    tokens = model.tokenizer.encode("a🙂世界b")
    assert len(tokens) > 5
    assert list(model.stream([5], **forcing([5], tokens))) == list("a🙂世界b")


@pytest.mark.parametrize(
    ("stops", "expected"), [(["XYXYZ"], "aXY"), (["YXZ", "YZ", "XYZb"], "aXYXYX"), (["b!"], "aXYXYXYZb")]
)
def test_overlapping_stop_strings_that_span_tokens_do_not_leak(model, stops, expected):
    stream = model.stream([5], stop_strings=stops, **forcing([5], model.tokenizer.encode("aXYXYXYZb")))
    assert "".join(stream) == stream.result.text == expected


@pytest.mark.parametrize(
    ("stops", "text", "generated", "reason"),
    [
        (["XYZ"], "aXYX", "aXYXXYZ", "stop"),
        (["Z", "XX"], "aXY", "aXYXX", "stop"),
        (["a"], "", "a", "stop"),
        (["Qa", "b!"], "aXYXXYZb", "aXYXXYZb", "length"),
    ],
)
def test_a_stop_sequence_is_among_the_ids_and_not_in_the_text(model, stops, text, generated, reason):
    encode = model.tokenizer.encode
    options = forcing(encode("Q"), encode("aXYXXYZb"))
    stream = model.stream("Q", stop_token_ids=[encode(stop) for stop in stops], **options)
    assert "".join(stream) == stream.result.text == text
    assert (stream.result.token_ids, stream.result.finish_reason) == (encode(generated), reason)


@pytest.mark.parametrize(
    ("stop", "text", "generated", "reason"),
    [
        ("<|im_start|>", "aX", "aX<|im_start|>", "stop"),
        ("X<|im_start|>Y", "a", "aX<|im_start|>Y", "stop"),
        ("start|>YZ<|im", "aX", "aX<|im_start|>YZ<|im_end|>", "stop"),
        ("XY", "a", "aX<|im_start|>Y", "stop"),
        ("X<|im_end|>", "aXYZQ", "aX<|im_start|>YZ<|im_end|>Q<|endoftext|>", "eos"),
        ("<|endoftext|>", "aXYZQ", "aX<|im_start|>YZ<|im_end|>Q<|endoftext|>", "eos"),
        ("Q<|endoftext|>", "aXYZ", "aX<|im_start|>YZ<|im_end|>Q<|endoftext|>", "stop"),
    ],
)
def test_stop_strings_match_special_tokens(model, stop, text, generated, reason):
    encode = model.tokenizer.encode
    options = forcing([5], encode("aX<|im_start|>YZ<|im_end|>Q<|endoftext|>"))
    stream = model.stream([5], stop_strings=stop, **options)
    assert "".join(stream) == stream.result.text == text
    assert (stream.result.token_ids, stream.result.finish_reason) == (encode(generated), reason)


def test_processors_run_in_order_after_the_penalties(model, reference):
    bias = np.random.default_rng(0).normal(size=320).astype(np.float32)
    ours = [lambda ids, logits: logits + np.roll(bias, ids[-1]), lambda ids, logits: torch.tensor(logits) * 0.5]
    theirs = [lambda ids, scores: (scores + torch.tensor(np.stack([np.roll(bias, int(row[-1])) for row in ids]))) * 0.5]
    options = {"max_new_tokens": 12, "repetition_penalty": 0.7}
    found = model.generate([5, 6], logits_processor=ours, **options).token_ids
    assert found == reference_tokens(reference, [5, 6], logits_processor=theirs, **options)
    result = model.generate([5, 6], logits_processor=ours, num_beams=3, **options)
    assert_beams_match(reference, result, logits_processor=theirs, num_beams=3, **options)


def test_a_stopping_rule_sees_the_new_token_and_the_logits_it_came_from(model):
    def fourth(ids, logits):
        assert ids[:2] == [5, 6]
        assert ids[-1] == logits.argmax()
        return len(ids) == 6

    result = model.generate([5, 6], stopping_criteria=[lambda ids, logits: False, fourth])
    assert (result.token_ids, result.finish_reason) == (model.generate([5, 6], max_new_tokens=4).token_ids, "stop")


@pytest.mark.parametrize("mode", [{}, {"do_sample": True}, {"num_beams": 2}, {"penalty_alpha": 0.5}])
@pytest.mark.parametrize(
    ("returned", "message"),
    [(np.zeros(3), "shape"), ("x", "must return"), (np.full(320, np.nan), "NaN"), (np.full(320, -np.inf), "No token")],
)
def test_a_processor_that_returns_nonsense(model, mode, returned, message):
    with pytest.raises(nspeed.OptionError, match=message):
        model.generate([5], logits_processor=lambda ids, logits: returned, **mode)
    assert_no_page_is_held(model)


@pytest.mark.parametrize("minimum", ["min_new_tokens", "min_length"])
def test_the_default_limit_gives_way_to_a_minimum(model, minimum):
    assert len(model.generate([5], **{minimum: 300}).token_ids) >= 299
