"""Files that earlier releases wrote, with the logits that those gave. Add files here, and never remake one."""

from pathlib import Path

import numpy as np
import pytest

import nspeed

FOLDER = Path(__file__).parent


# The logits reach 6. Another instruction set may round an f16 key or an int8 activation the other way.
@pytest.mark.parametrize(("kind", "tolerance"), [("f16", 0.01), ("int4", 0.1), ("best", 0.1)])
def test_a_file_of_format_version_1_gives_its_logits_and_tokens(kind, tolerance):
    with np.load(FOLDER / "v1-logits.npz") as expected, nspeed.load(FOLDER / f"v1-{kind}.gguf", threads=1) as model:
        np.testing.assert_allclose(model.logits(expected["token_ids"]), expected[kind], atol=tolerance)
        assert model.tokenizer.encode("Once upon a fox") == [278, 287, 273, 310, 262, 276]
