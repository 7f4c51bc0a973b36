"""The n-gram table of speculative decoding comes from our own text, and from no other."""

import gguf
import numpy as np
import pytest

import nspeed
from nspeed.api.load import open_model_file
from nspeed.formats.draft_table import ANY_TOKEN, DRAFT_TABLE_KEY, MOST_ROWS, read_draft_table
from nspeed.formats.save import save_model
from nspeed.formats.source import ModelSource
from nspeed.quantize import ngrams
from support.generation import set_on

SHORT = {"calib_iters": 2, "calib_len": 32, "threads": 1}


@pytest.fixture
def roomy(monkeypatch):
    """A tiny model would get no table."""
    monkeypatch.setattr(ngrams, "_WEIGHTS_PER_BYTE", 10)


def stored(path):
    field = gguf.GGUFReader(path).get_field(DRAFT_TABLE_KEY)
    return field and field.contents()


def test_a_row_has_the_likeliest_follower_and_its_smoothed_chance():
    table = ngrams.learn_table([[1, 2, 3]] * 12 + [[4, 2, 5]] * 4, 100)
    assert table[ANY_TOKEN, 2] == (3, 60)  # 12 of 16 + 4
    assert table[4, 2] == (5, 60)  # (4 + 4 * 0.2) of 4 + 4
    assert table[1, 2] == (3, 90)
    assert ngrams.learn_table([[1, 2, 3]] * 12 + [[4, 2, 5]] * 4, 1) == {(ANY_TOKEN, 1): (2, 75)}


def test_a_users_text_leaves_no_trace_in_it(roomy, odd_f32, tmp_path):
    (text := tmp_path / "secret.txt").write_text("The code of the safe is zq7-xj9. " * 200)
    plain, default, own = (
        stored(nspeed.quantize_model(odd_f32, tmp_path / f"{number}.gguf", **options))
        for number, options in enumerate([{"method": "rtn"}, SHORT, {"calib": text, **SHORT}])
    )
    assert plain == default == own
    assert len(own) > 1000


def test_it_counts_toward_the_target_size_and_a_tiny_model_has_none(odd_f32, tmp_path, monkeypatch):
    without = nspeed.quantize_model(odd_f32, tmp_path / "a.gguf", **SHORT)
    assert stored(without) is None
    monkeypatch.setattr(ngrams, "_WEIGHTS_PER_BYTE", 20)
    path = nspeed.quantize_model(odd_f32, tmp_path / "b.gguf", target_size=without.stat().st_size, **SHORT)
    assert stored(path)
    assert path.stat().st_size <= without.stat().st_size


def test_it_guesses_common_words_that_the_context_lacks(odd_f32, tmp_path, monkeypatch):
    def accepted(path):
        with nspeed.load(path, threads=1) as model:
            ids = model.tokenizer.encode("something quite interesting should happen, and you would think so", False)
            result = model.generate([5], logits_processor=set_on(ids, 1), max_new_tokens=len(ids))
        assert result.token_ids == ids
        return result.timings.accepted_tokens

    without = accepted(nspeed.quantize_model(odd_f32, tmp_path / "a.gguf", method="rtn"))
    monkeypatch.setattr(ngrams, "_WEIGHTS_PER_BYTE", 1)
    assert accepted(nspeed.quantize_model(odd_f32, tmp_path / "b.gguf", method="rtn")) >= without + 5


@pytest.mark.parametrize(
    "value",
    [
        "text",
        np.int32(3),
        np.array([1, 2, 3, 50], np.float32),
        np.array([1, 2, 3], np.int32),
        *(np.array(row, np.int32) for row in ([-2, 1, 1, 50], [1, -1, 1, 50], [1, 1, 320, 50], [1, 1, 1, 100])),
        np.ones(4 * MOST_ROWS + 4, np.int32),
    ],
)
def test_a_damaged_table_is_refused(odd_f32, out, value):
    with open_model_file(odd_f32) as file:
        source = file.source()
        save_model(out, ModelSource({**source.metadata, DRAFT_TABLE_KEY: value}, source.tensors), {})
    with pytest.raises(nspeed.ModelFileError, match=f"{DRAFT_TABLE_KEY} is damaged"):
        nspeed.load(out)
    assert read_draft_table({DRAFT_TABLE_KEY: np.array([-1, 0, 319, 99], np.int32)}, 320) == {(-1, 0): (319, 99)}
