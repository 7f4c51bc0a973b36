"""What a careless download leaves in place of a checkpoint's file is named, whichever file it is."""

import shutil

import pytest

from support.commands import assert_refused
from support.models.checkpoints import tiny_checkpoint

STAND_INS = {
    "Git LFS pointer": "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1234\n",
    "web page": "\n<!DOCTYPE html>\n<html><body>A file's page on the hub</body></html>",
}
# Each file, and those that would be read in its place.
FILES = {
    "model.safetensors": (),
    "model.safetensors.index.json": ("model.safetensors",),
    "pytorch_model.bin": ("model.safetensors",),
    "config.json": (),
    "generation_config.json": (),
    "tokenizer.json": (),
    "tokenizer_config.json": (),
    "tokenizer.model": ("tokenizer.json",),
    "chat_template.jinja": (),
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("whole"))


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("name", FILES)
def test_the_file_and_what_it_holds_are_named(checkpoint, tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint, "copy", ignore=shutil.ignore_patterns(*FILES[name]))
    (tmp_path / "copy" / name).write_text(STAND_INS[kind])
    assert_refused(["convert", "copy"], 1, name, kind)
