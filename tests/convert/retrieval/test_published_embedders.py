"""Small published models against sentence-transformers: exactly at f32, and closely in ns-quantize's default file."""

import numpy as np
import pytest

import nspeed
from nspeed.convert.hub import checkpoint_folder
from nspeed.formats.model_file import ModelFile
from support.models.encoders import QUERY, TEXTS, assert_close, reference_scores, reference_vectors

pytestmark = pytest.mark.slow

SHORT = ["", "I", "x", "?", "7", "é", "я", "人", "の", "ع", "क", "🙂"]


@pytest.fixture(scope="module")
def texts(shared_data):
    files = sorted((shared_data / "text" / "udhr").glob("*.txt"))
    return [*TEXTS, *SHORT, *(path.read_text(encoding="utf-8")[1000:1120] for path in files), TEXTS[-1] * 12]


def both_files(name, folder):
    exact, default = nspeed.convert_model(name, folder / "f32.gguf"), nspeed.quantize_model(name, folder / "int8.gguf")
    with ModelFile(default) as file:
        assert file.weights["blk.0.ffn_down.weight"].format.compute == "int8"
    with nspeed.load(exact, memory_dtype="f32") as first, nspeed.load(default) as second:
        yield from (first, second)
    exact.unlink()


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_vectors(tmp_path, texts, name):
    exact, rounded = (model.embed(texts, truncate=True) for model in both_files(name, tmp_path))
    expected = reference_vectors(checkpoint_folder(name), texts, batch_size=1)
    assert_close(exact, expected)
    cosines = (rounded * expected).sum(1) / np.linalg.norm(rounded, axis=1) / np.linalg.norm(expected, axis=1)
    assert cosines.min() >= 0.995, texts[cosines.argmin()]


def test_scores(tmp_path, texts):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    exact, rounded = (model.rerank(QUERY, texts[:4] + texts[5:], truncate=True) for model in both_files(name, tmp_path))
    expected = reference_scores(checkpoint_folder(name), texts[:4] + texts[5:], batch_size=1)
    assert_close(exact, expected)
    assert abs(rounded - expected).max() < 0.02 * np.ptp(expected)
