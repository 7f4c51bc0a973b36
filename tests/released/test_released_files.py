"""Files that earlier releases wrote, with the logits that those gave. Add files here, and never remake one."""

import sys
from pathlib import Path

import numpy as np
import pytest

import nspeed
from nspeed.convert import model_types
from support.released_files import answers

FOLDER = Path(__file__).parent


# The logits reach 6. Another instruction set may round an f16 key or an int8 activation the other way.
@pytest.mark.parametrize(("kind", "tolerance"), [("f16", 0.01), ("int4", 0.1), ("best", 0.1)])
def test_a_file_of_format_version_1_gives_its_logits_and_tokens(kind, tolerance):
    with np.load(FOLDER / "v1-logits.npz") as expected, nspeed.load(FOLDER / f"v1-{kind}.gguf", threads=1) as model:
        np.testing.assert_allclose(model.logits(expected["token_ids"]), expected[kind], atol=tolerance)
        assert model.tokenizer.encode("Once upon a fox") == [278, 287, 273, 310, 262, 276]


@pytest.mark.parametrize("path", sorted([*FOLDER.glob("v1/*.gguf"), FOLDER / "v1/onnx"]), ids=lambda path: path.stem)
def test_each_kind_of_model_tower_and_weight_format_gives_its_answers(path):
    if path.name == "onnx" and sys.platform == "win32":
        pytest.importorskip("onnxruntime")  # The wheel is tested without extras.
    with np.load(FOLDER / "v1/answers.npz") as stored, nspeed.load(path, threads=1, memory_dtype="f32") as model:
        expected = {name.partition("/")[2]: stored[name] for name in stored if name.startswith(f"{path.stem}/")}
        found = answers(path.stem, model)
    assert found.keys() == expected.keys()
    # Files that are named for a weight format may round their activations, and the others compute in f32.
    tolerance = 1e-3 if path.stem in (*model_types(), "onnx") else 0.1
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, rtol=0, atol=tolerance, err_msg=name)
