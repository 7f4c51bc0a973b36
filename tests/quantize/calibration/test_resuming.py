"""A stopped run goes on from its last finished step. The oracle is a run that nothing stopped."""

import errno
import logging
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import nspeed
from nspeed.quantize.calibration.journal import Journal
from nspeed.quantize.layerwise import LayerwiseQuantizer
from support.conversion import edited_tensors
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint

SHORT = {"calib_iters": 2, "calib_len": 32, "threads": 1}
KEPT = Path("out.gguf.nspeed-resume")
GROUPS = 9  # Four in each of two layers, and the head, which is the embedding too.

KILLED = """
import os, signal, sys, nspeed
from nspeed.quantize.calibration.journal import Journal

def add_step(journal, step, original=Journal.add_step):
    if len(journal.steps) == 5:
        os.kill(os.getpid(), signal.SIGKILL)
    original(journal, step)

Journal.add_step = add_step
nspeed.quantize_model(sys.argv[1], method="best", calib_iters=2, calib_len=32, threads=1)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("model"), hidden_size=64, tie_word_embeddings=True)


@pytest.fixture(scope="module")
def f32(folder, tmp_path_factory):
    return nspeed.convert_model(folder, tmp_path_factory.mktemp("file") / "f32.gguf")


@pytest.fixture(scope="module")
def unbroken(f32):
    return nspeed.quantize_model(f32, f32.with_name("unbroken.gguf"), **SHORT).read_bytes()


@pytest.fixture(autouse=True)
def notes(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "nspeed")
    return caplog


@pytest.fixture
def rounded(monkeypatch):
    """The groups that have been rounded."""
    groups, original = [], LayerwiseQuantizer.round_group
    monkeypatch.setattr(LayerwiseQuantizer, "round_group", lambda *given: groups.append(given[1]) or original(*given))
    return groups


def run(model, out_file="out.gguf", **options):
    return nspeed.quantize_model(model, out_file, **SHORT | options).read_bytes()


def after_steps(patch, steps, action):
    def add_step(journal, step, original=Journal.add_step):
        original(journal, step)
        if len(journal.steps) == steps and actions:
            actions.pop()()

    actions = [action]
    patch.setattr(Journal, "add_step", add_step)


def interrupt(model, steps=5, **options):
    with pytest.MonkeyPatch.context() as patch:
        after_steps(patch, steps, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(KeyboardInterrupt):
            run(model, **options)


def names():
    return sorted(path.name for path in Path().iterdir())


def test_a_killed_process_goes_on_without_probing_again(f32, tmp_path_factory, rounded, notes):
    assert subprocess.run([sys.executable, "-c", KILLED, f32], check=False).returncode == -signal.SIGKILL
    path = nspeed.quantize_model(f32, method="best", **SHORT)
    assert len(rounded) == GROUPS - 5
    assert "Resuming a stopped run after blk.1.attn_v" in notes.text
    assert names() == [path.name]
    assert path.read_bytes() == run(f32, tmp_path_factory.mktemp("other") / "out.gguf", method="best")


@pytest.mark.parametrize("steps", [1, GROUPS - 1, GROUPS])
def test_ctrl_c_keeps_the_finished_steps_in_a_private_folder(f32, unbroken, rounded, notes, steps):
    interrupt(f32, steps)
    assert f"The same command goes on from here. To give the work up, delete {KEPT}." in notes.text
    assert names() == [KEPT.name]
    assert not any(path.stat().st_mode & 0o077 for path in (KEPT, *KEPT.iterdir()))
    assert run(f32) == unbroken
    assert (len(rounded), names()) == (GROUPS, ["out.gguf"])


@pytest.mark.parametrize("options", [{"precision": "q4_0"}, {"weight_dtype": "nf4", "method": "gptq"}], ids=str)
def test_any_format_comes_back_after_two_stops(f32, options):
    interrupt(f32, 2, **options)
    interrupt(f32, 6, **options)
    assert run(f32, **options) == run(f32, "unbroken.gguf", **options)


@pytest.mark.parametrize("name", ["journal", "matrices"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]],
    ids=["cut", "changed"],
)
def test_a_torn_step_is_done_again(f32, unbroken, rounded, name, damage):
    interrupt(f32)
    (KEPT / name).write_bytes(damage((KEPT / name).read_bytes()))
    assert run(f32) == unbroken
    assert len(rounded) == GROUPS + 1


@pytest.mark.parametrize("change", ["weight", "text", "damp", "weight_dtype", "scale_dtype"])
def test_the_work_of_another_request_is_never_used(folder, rounded, notes, change):
    shutil.copytree(folder, "model")
    Path("text.txt").write_text(TRAINING_TEXT)
    interrupt("model", calib="text.txt")
    if change == "weight":
        with edited_tensors(Path("model")) as tensors:
            tensors["model.layers.0.mlp.up_proj.weight"][7, 3] += 0.5
    elif change == "text":
        Path("text.txt").write_text(TRAINING_TEXT.upper())
    others = {"damp": 0.1, "weight_dtype": "int5", "scale_dtype": "fp16"}  # Named fp16 scales may not become bf16.
    options = {name: value for name, value in others.items() if name == change}
    run("model", calib="text.txt", **options)
    assert len(rounded) == 5 + GROUPS
    assert "starts anew" in notes.text
    assert names() == ["model", "out.gguf", "text.txt"]


def test_a_second_run_at_once_leaves_the_first_alone(f32, unbroken, notes, monkeypatch):
    after_steps(monkeypatch, 3, lambda: run(f32, weight_dtype="int5"))
    assert run(f32) == unbroken
    assert "another run is using it" in notes.text
    assert names() == ["out.gguf"]


def test_a_full_disk_costs_only_the_step_at_hand(f32, unbroken, rounded):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch:
        after_steps(patch, 5, lambda: patch.setattr(os, "fsync", full))
        with pytest.raises(nspeed.ModelFileError, match="Free some space"):
            run(f32)
    assert run(f32) == unbroken
    assert len(rounded) == GROUPS + 1


def test_another_outputs_work_is_kept_for_a_week(f32):
    interrupt(f32)
    run(f32, "other.gguf")
    assert KEPT.exists()
    long_ago = KEPT.stat().st_mtime - 8 * 24 * 3600
    os.utime(KEPT / "journal", (long_ago, long_ago))
    run(f32, "other.gguf")
    assert names() == ["other.gguf"]


def test_a_file_in_the_folders_place_is_left_alone(f32, unbroken, notes):
    KEPT.write_text("precious")
    assert run(f32) == unbroken
    assert KEPT.read_text() == "precious"
    assert "it cannot go on" in notes.text
