"""A published mixture of experts, from the hub, against transformers."""

import numpy as np
import pytest
import torch

import nspeed
from support.generation import reference_tokens
from support.models.checkpoints import reference_model

NAME = "ibm-granite/granite-3.1-1b-a400m-instruct"


@pytest.mark.large
def test_granite_gives_the_tokens_and_logits_of_transformers(tmp_path):
    path = nspeed.convert_model(NAME, tmp_path / "f32.gguf")
    with nspeed.load(path) as model:
        result = model.generate("Once upon a time", max_new_tokens=16)
        ids = result.prompt_token_ids + result.token_ids
        found = model.logits(ids)
    path.unlink()
    reference = reference_model(NAME)
    assert result.token_ids == reference_tokens(reference, result.prompt_token_ids, max_new_tokens=16)
    with torch.no_grad():
        expected = reference(torch.tensor([ids])).logits[0].numpy()
    assert np.abs(found - expected).max() < 1e-4 * np.abs(expected).max()
