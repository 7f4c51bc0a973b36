import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nspeed.convert.tokenizer.to_gguf import tokenizer_metadata
from nspeed.errors import InputError, ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.writer import write_gguf
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from support.models.tokenizer_folders import KINDS, TEXT, both_tokenizers, tokenizer_folder


@pytest.fixture(scope="module", params=KINDS)
def pair(request, tmp_path_factory):
    return both_tokenizers(tokenizer_folder(tmp_path_factory.mktemp("tokenizer"), request.param))


def assert_same(ours, original, text):
    for add in (True, False):
        ids = original.encode(text, add_special_tokens=add)
        assert ours.encode(text, add_special_tokens=add) == ids
        for skip in (True, False):
            assert ours.decode(ids, skip_special_tokens=skip) == original.decode(ids, skip_special_tokens=skip)


def test_text_in_many_scripts(pair, shared_data):
    files = sorted((shared_data / "text" / "udhr").iterdir())
    assert files
    for path in files:
        assert_same(*pair, path.read_text(encoding="utf-8"))


PIECES = ["<tool>", "[gap]", "<s>", "</s>", " ", "  ", "\n", "fox", " the", "<", ".", "'s", "🙂", "\0"]


@given(st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join))
def test_ids_and_text_around_added_tokens(pair, text):
    assert_same(*pair, text)


def test_special_tokens_can_be_configured_as_plain_text(tmp_path):
    ours, original = both_tokenizers(tokenizer_folder(tmp_path, split_special_tokens=True))
    assert original.eos_token_id not in ours.encode("a</s>b")
    assert_same(ours, original, "a</s>b")


def test_stored_truncation_and_padding_do_not_apply(tmp_path):
    def limit(backend):
        backend.enable_truncation(4)
        backend.enable_padding(length=500)

    converted, original = both_tokenizers(tokenizer_folder(tmp_path, change=limit))
    as_saved = Tokenizer({keys.TOKENIZER_JSON: (tmp_path / "tokenizer.json").read_text(encoding="utf-8")})
    assert 4 < len(converted.encode(TEXT[0])) < 500
    assert converted.encode(TEXT[0]) == as_saved.encode(TEXT[0]) == original.encode(TEXT[0])


def test_spare_embedding_rows_decode_to_nothing(tmp_path):
    ours, original = both_tokenizers(tokenizer_folder(tmp_path), spare_rows=5)
    ids = np.array([len(original), *original.encode("fox"), len(original) + 4])
    assert ours.decode(ids) == "<s>fox"
    with pytest.raises(InputError, match=f"from 0 to {len(original) + 4}"):
        ours.decode([len(original) + 5])


def test_tokens_beyond_the_embedding_still_encode_and_decode(tmp_path):
    assert_same(*both_tokenizers(tokenizer_folder(tmp_path), spare_rows=-2), "a<tool>")


@pytest.mark.parametrize("ids", [[-1], [10**6], [2**70], [1.0], [True], ["1"], [[1]], "12", 5, None])
def test_bad_ids_are_refused(pair, ids):
    with pytest.raises(InputError, match=r"[Tt]oken id"):
        pair[0].decode(ids)


@pytest.mark.parametrize(("text", "message"), [("a\udcffb", r"character 2 .* U\+DCFF"), (b"a", "not bytes")])
def test_bad_text_is_refused(pair, text, message):
    with pytest.raises(InputError, match=message):
        pair[0].encode(text)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({keys.TOKENIZER_JSON: None}, "no tokenizer.json"),
        ({keys.TOKENIZER_JSON: '{"model": 3}'}, "cannot be loaded"),
        ({keys.TOKENIZER_JSON: "\udcff"}, "cannot be loaded"),
        ({keys.SPECIAL_TOKENS: "[1"}, "special_tokens is damaged"),
        ({keys.EOS_IDS: "2"}, "eos_token_ids is not"),
    ],
)
def test_a_missing_or_damaged_tokenizer_is_explained(tmp_path, changes, message):
    metadata = tokenizer_metadata(tokenizer_folder(tmp_path), 500) | changes
    with pytest.raises(ModelFileError, match=message):
        Tokenizer({key: value for key, value in metadata.items() if value is not None})


USE_FROM_FILE = """
import sys
from nspeed.formats.gguf.reader import GgufFile
from nspeed.runtime.tokenizer.detokenizer import TextStream
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

tokenizer = Tokenizer(GgufFile(sys.argv[1]).metadata)
print("".join(map(TextStream(tokenizer, []).push, tokenizer.encode("a fox"))))
print(sorted({"torch", "transformers", "huggingface_hub", "gguf", "jinja2", "rich"} & set(sys.modules)))
"""


def test_a_file_tokenizes_without_the_heavy_libraries(tmp_path):
    write_gguf(tmp_path / "m.gguf", tokenizer_metadata(tokenizer_folder(tmp_path), 500), [])
    assert subprocess.check_output([sys.executable, "-c", USE_FROM_FILE, tmp_path / "m.gguf"]) == b"a fox\n[]\n"
