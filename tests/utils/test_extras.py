from importlib import metadata

import pytest

import nspeed
from nspeed.utils.extras import how_to_install, require


def test_only_what_is_missing_is_named_with_its_install_command():
    require("media", "numpy")
    with pytest.raises(nspeed.Error, match=r"needs no_such_library\. .*pip install '\.\[media\]' in a clone"):
        require("media", "numpy", "no_such_library")


def test_without_a_clone_the_extras_own_libraries_are_installed(monkeypatch):
    declared = ["numpy>=2", 'onnx>=1.18; extra == "onnx"', "onnxruntime ; extra == 'onnx'", 'soxr; extra == "media"']
    monkeypatch.setattr(metadata, "requires", lambda name: declared)
    assert how_to_install("onnx").endswith("anywhere: pip install 'onnx>=1.18' onnxruntime")


def test_an_app_that_left_the_metadata_out_still_gets_a_command(monkeypatch):
    monkeypatch.setattr(metadata, "requires", lambda name: metadata.distribution("no-such-package"))
    assert how_to_install("onnx").endswith("pip install '.[onnx]' in a clone.")
