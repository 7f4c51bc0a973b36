"""What is particular to gpt-oss: where a reply in the Harmony format ends."""

import pytest
import transformers

from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary
from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.formats.gguf import tokenizer_keys as keys
from support.models.checkpoints import save_tokenizer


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
