"""transformers' `generate` as an oracle, and a check that calls leave no page behind."""

import pytest


def reference_tokens(reference, ids, **options):
    torch = pytest.importorskip("torch")
    inputs = torch.tensor([ids])
    output = reference.generate(inputs, attention_mask=torch.ones_like(inputs), do_sample=False, **options)
    return output[0, len(ids) :].tolist()


def assert_beams_match(reference, result, tolerance=1e-4, **options):
    torch = pytest.importorskip("torch")
    inputs = torch.tensor([result.prompt_token_ids])
    output = reference.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        do_sample=False,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    lengths = (output.beam_indices >= 0).sum(1).tolist()
    expected = [row[inputs.shape[1] :][:length] for row, length in zip(output.sequences.tolist(), lengths, strict=True)]
    assert [one.token_ids for one in result.sequences] == expected, options
    scores = torch.tensor([one.score for one in result.sequences])
    torch.testing.assert_close(scores, output.sequences_scores, rtol=tolerance, atol=tolerance)


def assert_no_page_is_held(model):
    model.reset_cache()
    assert model.engine.pages.pages_in_use == 0


def set_on(script, prompt_length):
    """A processor for a model that much prefers these tokens, in turn. What is ruled out stays so."""

    def prefer(ids, logits):
        logits[script[len(ids) - prompt_length :][:1]] += 1e4

    return prefer
