"""Tests against llama.cpp's own programs, which take long to build: LLAMA_CPP_BIN=<folder> pytest tests/llama_cpp"""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

FOLDER = os.environ.get("LLAMA_CPP_BIN")


def pytest_collection_modifyitems(config, items):
    if not FOLDER:
        config.hook.pytest_deselected(items=[item for item in items if item.path.parent == Path(__file__).parent])
        items[:] = [item for item in items if item.path.parent != Path(__file__).parent]


@pytest.fixture(scope="session")
def llama():
    """`llama("quantize", ...)` runs llama-quantize, and returns what it printed."""

    def run(tool, *args):
        program = shutil.which(f"llama-{tool}", path=Path(FOLDER).expanduser())
        assert program, f"LLAMA_CPP_BIN is {FOLDER}, which has no llama-{tool}"
        result = subprocess.run([program, *map(str, args)], capture_output=True, text=True, errors="replace")
        assert result.returncode == 0, result.stderr[-3000:]
        return result.stdout + result.stderr

    return run


@pytest.fixture(scope="session")
def llama_source():
    """The checkout in which the programs were built."""
    for folder in Path(FOLDER).expanduser().resolve().parents:
        if (folder / "convert_hf_to_gguf.py").is_file():
            return folder
    pytest.skip(f"no folder above {FOLDER} has llama.cpp's converter")
