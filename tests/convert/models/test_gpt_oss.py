"""What is particular to gpt-oss: its sinks in any batch, its bf16 experts, and where a reply in Harmony ends."""

import numpy as np
import pytest
import transformers
from convert.models.cases.experts import GPT_OSS, TINY

import nspeed
from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.formats.gguf import tokenizer_keys as keys
from support.conversion import assert_logits_match
from support.models.checkpoints import save_tokenizer, tiny_checkpoint
from support.models.family_cases import TOKENS


def test_bf16_experts_that_are_read_in_small_blocks_give_transformers_logits(tmp_path, monkeypatch):
    monkeypatch.setattr("nspeed.formats.source.BLOCK_VALUES", 1500)
    assert_logits_match(tiny_checkpoint(tmp_path, "gpt_oss", dtype="bfloat16", **TINY | GPT_OSS))


def test_chunks_batches_and_a_kept_prefix_change_no_bit(tmp_path):
    folder = tiny_checkpoint(tmp_path / "model", "gpt_oss", **TINY | GPT_OSS)
    path = nspeed.quantize_model(folder, tmp_path / "int4.gguf", method="rtn", threads=1)
    prompts, greedy = [TOKENS[:40], TOKENS[:35] + TOKENS[:3]], {"max_new_tokens": 8, "min_new_tokens": 8}
    with nspeed.load(path, threads=1, prefix_cache=False) as plain, nspeed.load(path, prompt_chunk=5) as other:
        np.testing.assert_array_equal(other.logits(TOKENS), plain.logits(TOKENS))
        expected = [plain.generate(prompt, **greedy).token_ids for prompt in prompts]
        for _ in range(2):
            assert [result.token_ids for result in other.generate(prompts, **greedy)] == expected


@pytest.fixture
def harmony(tmp_path):
    """As first published: only <|return|> is named as an end."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(save_tokenizer(tmp_path))
    marks = ["<|start|>", "<|end|>", "<|message|>", "<|channel|>", "<|call|>"]
    tokenizer.add_special_tokens({"eos_token": "<|return|>", "extra_special_tokens": marks})
    tokenizer.save_pretrained(tmp_path)
    return tokenizer, tokenizer_metadata(tmp_path, len(tokenizer))


def test_a_reply_ends_at_a_tool_call_too(harmony):
    tokenizer, metadata = harmony
    assert tokenizer.convert_ids_to_tokens(metadata[keys.EOS_IDS].tolist()) == ["<|return|>", "<|call|>"]


def test_the_end_of_a_message_ends_no_reply_even_if_a_file_says_so(harmony):
    tokenizer, metadata = harmony
    foreign = {key: value for key, value in metadata.items() if key.startswith("tokenizer.ggml.")}
    foreign[keys.EOT_ID] = tokenizer.convert_tokens_to_ids("<|end|>")
    endings = tokenizer.convert_ids_to_tokens(tokenizer_from_vocabulary(foreign)[keys.EOS_IDS].tolist())
    assert {"<|return|>", "<|call|>"} <= {*endings}
    assert "<|end|>" not in endings
