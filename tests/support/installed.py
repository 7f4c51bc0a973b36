"""Checks an installed nspeed, with nothing but its own dependencies. ISA is the instruction set that it must choose.

python -I tests/support/installed.py [ISA]
"""

import sys
from importlib import metadata
from pathlib import Path

import numpy as np

import nspeed
from nspeed.quantize.calibration import corpus, text

TESTS = Path(__file__).resolve().parents[1]


def main(isa=None):
    package = Path(nspeed.__file__).resolve().parent
    assert package.parent != TESTS.parent, "This is the checkout's nspeed."
    assert (package / "py.typed").is_file() and (package / "_native.pyi").is_file()
    assert all(map(corpus.documents, text.SHARES)) and corpus.held_out_documents()
    assert metadata.version("nspeed") == nspeed.__version__
    with np.load(TESTS / "released/v1-logits.npz") as saved, nspeed.load(TESTS / "released/v1-int4.gguf") as model:
        # The tolerance is that of test_released_files.py.
        np.testing.assert_allclose(model.logits(saved["token_ids"]), saved["int4"], atol=0.1)
        assert isa in (None, model.engine.isa), f"It chose {model.engine.isa}."
        print(f"nspeed {nspeed.__version__} gives the saved logits with its {model.engine.isa} kernels.")


if __name__ == "__main__":
    main(*sys.argv[1:])
