from functools import partial

import pytest

import nspeed
from support.scripted import blank_file, with_template


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """Makes a model for a chat template."""
    with nspeed.load(blank_file(tmp_path_factory.mktemp("blank") / "blank.gguf"), threads=1) as blank:
        yield partial(with_template, blank)
