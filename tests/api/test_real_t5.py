"""Published encoder-decoders, from the hub, against transformers."""

import numpy as np
import pytest
import transformers

import nspeed
from support.models.encoder_decoders import Seq2SeqOracle

pytestmark = pytest.mark.slow

PROMPT = "translate English to German: The house is wonderful, and the children are playing in the garden."


@pytest.mark.parametrize("name", ["google/flan-t5-small", "google-t5/t5-small"])
def test_f32_matches_transformers_and_int8_stays_close(name, tmp_path):
    oracle, tokenizer = Seq2SeqOracle.load(name), transformers.AutoTokenizer.from_pretrained(name)
    ids, beams = tokenizer(PROMPT).input_ids, {"num_beams": 3, "max_new_tokens": 8}
    f32 = nspeed.convert_model(name, tmp_path / "f32.gguf")
    with nspeed.load(f32) as model:
        result = model.generate(PROMPT, max_new_tokens=32)
        assert (result.prompt_token_ids, result.token_ids) == (ids, oracle.greedy(ids, max_new_tokens=32))
        assert result.text == tokenizer.decode(result.token_ids, skip_special_tokens=True)
        assert [model.generate(PROMPT, **beams).token_ids] == oracle.beams(ids, **beams)[0]
        expected = oracle.logits(ids)
        np.testing.assert_allclose(oracle.our_logits(model, ids), expected, rtol=0, atol=1e-5 * np.abs(expected).max())

    # Its activations reach tens of thousands, and this file has int8 products and an f16 cache.
    int8 = nspeed.quantize_model(f32, tmp_path / "int8.gguf", weight_dtype="int8")
    with nspeed.load(int8) as model:
        chosen = model.logits(ids, decoder_input_ids=[0, *result.token_ids[:-1]]).argmax(1)
    assert (chosen == result.token_ids).mean() >= 0.9
    f32.unlink()
    int8.unlink()
