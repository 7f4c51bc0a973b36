import pytest
import torch

import nspeed
from support.generation import assert_no_page_is_held
from support.models.checkpoints import reference_model, tiny_checkpoint

PROMPT = list(range(10, 22))


@torch.no_grad()
def next_logprobs(reference, window):
    return reference(torch.tensor([window])).logits[0, -1].log_softmax(0)


def shifted(window, keep, context):
    return window if len(window) <= context else window[:keep] + window[keep + max(1, (context - keep) // 2) :]


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
def test_a_full_context_keeps_its_start_and_its_newer_half(tmp_path, model_type):
    folder = tiny_checkpoint(tmp_path, model_type)
    model, reference = nspeed.load(folder, context_length=24, prompt_chunk=7), reference_model(folder)
    for keep in (0, 5, -1, 23):
        window, expected = list(PROMPT), []
        for _ in range(45):
            expected.append(int(next_logprobs(reference, window).argmax()))
            window = shifted([*window, expected[-1]], len(PROMPT) if keep < 0 else keep, 24)
        result = model.generate(PROMPT, keep=keep, max_new_tokens=45, eos_token_id=[])
        assert (result.token_ids, result.finish_reason) == (expected, "length")
        rows = reference.get_input_embeddings()(torch.tensor(PROMPT))
        assert model.generate(inputs_embeds=rows, keep=keep, max_new_tokens=45, eos_token_id=[]).token_ids == expected
    assert_no_page_is_held(model)


def test_each_beam_shifts_its_own_context(f32_file, reference):
    model = nspeed.load(f32_file, context_length=16)
    result = model.generate(PROMPT, keep=3, num_beams=3, num_return_sequences=3, max_new_tokens=15, eos_token_id=[])
    for beam in result.sequences:
        window, total = list(PROMPT), 0
        for token in beam.token_ids:
            total += float(next_logprobs(reference, window)[token])
            window = shifted([*window, token], 3, 16)
        assert beam.score == pytest.approx(total / 15, abs=1e-4)
    assert_no_page_is_held(model)


@pytest.mark.parametrize("mode", [{"do_sample": True}, {"num_beams": 3}, {"penalty_alpha": 0.5}, {"draft": "lookup"}])
@pytest.mark.parametrize("context", [12, 13, 20])
def test_without_keep_every_mode_stops_and_says_why(f32_file, mode, context):
    result = nspeed.load(f32_file, context_length=context).generate(PROMPT, eos_token_id=[], **mode)
    assert (len(result.token_ids), result.finish_reason) == (context - len(PROMPT) + 1, "context")


@pytest.mark.parametrize("keep", [12, 99, -1])
def test_keeping_the_whole_context_is_an_error(f32_file, keep):
    with pytest.raises(nspeed.OptionError, match="no room in a context of 12"):
        nspeed.load(f32_file, context_length=12).stream(PROMPT, keep=keep)
