"""Each image-to-text family gives transformers' prompt, tokens and probabilities, from the same pictures."""

from functools import partial

import numpy as np
import pytest
import transformers

import nspeed
from support.models import vision
from support.models.vision import SQUARE, picture

TWO = ("the <image> fox<image>dog", [picture(1), picture(2, 30, 71)])
ONE = ("the fox", [picture(1)])
LENGTH = {"max_new_tokens": 6, "min_new_tokens": 6}
SIGLIP = transformers.SiglipImageProcessorPil(size={"height": 24, "width": 24}, resample=2)
PADDED = transformers.LlavaImageProcessorPil(**SQUARE | {"size": {"shortest_edge": 21}}, do_pad=True)
GEMMA = {"model_type": "gemma2", "head_dim": 16, "attn_logit_softcapping": None, "final_logit_softcapping": 2.0}
CASES = {
    "llava": (vision.llava, TWO),
    "llava-siglip-qwen2": (
        partial(
            vision.llava,
            tower="siglip",
            text={"model_type": "qwen2", "tie_word_embeddings": True},
            images=SIGLIP,
            vision_feature_layer=-1,
            vision_feature_select_strategy="full",
        ),
        TWO,
    ),
    "llava-padded-layers-gemma2": (
        partial(vision.llava, text=GEMMA, images=PADDED, vision_feature_layer=[0, -2], multimodal_projector_bias=False),
        TWO,
    ),
    "llava-gpt2": (partial(vision.llava, text={"model_type": "gpt2", "tie_word_embeddings": False}), TWO),
    "idefics3": (vision.idefics3, TWO),
    "smolvlm-unsplit": (partial(vision.idefics3, model_type="smolvlm", do_image_splitting=False), TWO),
    "git": (vision.git, ONE),
    "git-caption": (partial(vision.git, pad_token_id=5), ("", ONE[1])),
    "git-clip": (partial(vision.git, num_image_with_embedding=2, max_position_embeddings=24), ("the fox", TWO[1])),
    "maira2": (vision.maira2, TWO),
    "maira2-gated-phi3": (
        partial(vision.maira2, text="phi3", layers=1, layer=0, use_swiglu_ffn=True, out_indices=[2, 3], qkv_bias=False),
        TWO,
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_a_family_sees_what_its_oracle_sees(tmp_path, name):
    make, (text, images) = CASES[name]
    (folder := tmp_path / "checkpoint").mkdir()
    original = make(folder)
    inputs = original.inputs(text, images)
    tokens, logprobs = original.generate(inputs, **LENGTH)

    path = nspeed.convert_model(folder, tmp_path / "f32.gguf")
    with nspeed.load(path, threads=1, prompt_chunk=7) as model:
        result = model.generate(text, images=images, logprobs=True, **LENGTH)
        assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
        assert result.token_ids == tokens
        np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=1e-4)
        beams = model.generate(result.prompt_token_ids, images=images, num_beams=3, **LENGTH)
        assert beams.token_ids == original.generate(inputs, num_beams=3, **LENGTH)[0]

    small = nspeed.quantize_model(path, tmp_path / "int8.gguf", weight_dtype="int8", group_size=32, threads=1)
    with nspeed.load(small, threads=1) as model:
        forced = [*result.prompt_token_ids, *tokens]
        scored = model.generate(forced, images=images, prompt_logprobs=True, max_new_tokens=0).prompt_logprobs
    assert 1e-5 < np.abs(np.subtract(scored[-len(tokens) :], logprobs)).mean() < 0.1
