"""What a fine-tune adds to its tokenizer."""

import numpy as np
import pytest

from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.models.tokenizer_folders import both_tokenizers, tokenizer_folder

WORDS = ["Größe", "đem", "señor", " café", "año 1", "人人", "<ü>"]


@pytest.mark.parametrize("kind", ["byte_bpe", "byte_fallback"])
def test_added_words_come_out_as_they_were_added(tmp_path, kind):
    ours, original = both_tokenizers(tokenizer_folder(tmp_path, kind, change=lambda backend: backend.add_tokens(WORDS)))
    text = "Würde" + "ö".join(WORDS) + "ö"
    ids = original.encode(text, add_special_tokens=False)
    assert set(original.convert_tokens_to_ids(WORDS)) <= set(ids)
    assert ours.decode(ids) == text
    stream = TextStream(ours, [])
    assert "".join(map(stream.push, ids)) + stream.flush() == text


def test_a_byte_that_is_listed_as_added_still_completes_its_character(tmp_path):
    ours, original = both_tokenizers(tokenizer_folder(tmp_path, change=lambda backend: backend.add_tokens(["¶"])))
    assert ours.decode(original.convert_tokens_to_ids(["Ã", "¶"])) == "ö"


def test_the_tokenizers_eos_counts_in_a_file_that_does_not_list_it(tmp_path):
    metadata = tokenizer_metadata(tokenizer_folder(tmp_path), 512) | {keys.EOS_IDS: np.array([7], np.uint32)}
    assert Tokenizer(metadata).eos_token_ids == (7, 2)
