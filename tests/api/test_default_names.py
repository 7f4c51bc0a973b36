"""A default output name never costs the user an earlier result."""

import errno
import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import nspeed
from nspeed.paths import newest_first
from support.commands import assert_refused, folder_contents, ns_ok
from support.models.checkpoints import tiny_checkpoint

FIRST, SECOND = Path("checkpoint-90-f32.gguf"), Path("checkpoint-90-f32~2.gguf")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Two training runs, whose checkpoints differ only in their weights."""
    return [tiny_checkpoint(tmp_path_factory.mktemp("run") / "checkpoint-90", seed=seed) for seed in (0, 1)]


@pytest.fixture(scope="module")
def converted(runs):
    return [nspeed.convert_model(run, run.parent / "named.gguf").read_bytes() for run in runs]


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def age_files():
    for path in Path().iterdir():
        os.utime(path, ns=(0, path.stat().st_mtime_ns - 10**10))


@pytest.mark.parametrize("flags", [[], ["--verify"]], ids=["plain", "verify"])
def test_a_second_source_of_one_name_gets_a_number(runs, converted, flags):
    ns_ok("convert", runs[0])
    result = ns_ok("convert", runs[1], *flags)
    assert f"Wrote {SECOND} " in result.stdout
    assert f"{FIRST} holds something else" in result.stderr
    assert folder_contents(Path()) == {FIRST: converted[0], SECOND: converted[1]}


def test_the_three_commands_follow_each_source_and_keep_their_names(runs):
    names = ["checkpoint-90-int4-g128.gguf", "checkpoint-90~2-int4-g128.gguf"]
    for run, name in [*zip(runs, names, strict=True)] * 2:
        for command in (["convert", run], ["quantize", "--method", "rtn"]):
            age_files()
            ns_ok(*command)
        assert newest_first(Path())[0].name == name
    assert set(Path().iterdir()) == {FIRST, SECOND, *map(Path, names)}


def test_quantizing_to_floats_can_be_repeated_though_its_result_is_the_next_input(runs):
    ns_ok("convert", runs[0])
    for _ in range(2):
        age_files()
        ns_ok("quantize", "--weight_dtype", "fp16")
    assert set(Path().iterdir()) == {FIRST, Path("checkpoint-90-fp16.gguf")}


def test_a_numbered_file_keeps_its_name_once_the_first_is_gone(runs):
    for run in runs:
        nspeed.convert_model(run)
    FIRST.unlink()
    assert [nspeed.convert_model(runs[1])] == [SECOND] == list(Path().iterdir())


def test_other_options_under_one_name_are_kept_apart(runs):
    config = json.loads((runs[0] / "config.json").read_text()) | {"max_position_embeddings": 77}
    Path("config.json").write_text(json.dumps(config))
    assert [nspeed.convert_model(runs[0], config_file=one) for one in (None, "config.json")] == [FIRST, SECOND]
    options = {"method": "gptq", "calib_iters": 1, "calib_len": 16, "threads": 1}
    made = [nspeed.quantize_model(FIRST, calib_seed=seed, **options).name for seed in (1, 2, 1)]
    assert made == [f"checkpoint-90-int4-g128-gptq{number}.gguf" for number in ("", "~2", "")]


def test_files_of_unknown_origin_and_links_are_left_alone(runs):
    FIRST.write_text("precious")
    SECOND.symlink_to("nowhere")
    assert nspeed.convert_model(runs[0]).name == "checkpoint-90-f32~3.gguf"
    assert (FIRST.read_text(), SECOND.exists()) == ("precious", False)


def test_a_folder_that_was_saved_again_does_not_replace_its_earlier_weights(runs, converted):
    for run in runs:
        nspeed.convert_model(shutil.copytree(run, "checkpoint-90", dirs_exist_ok=True))
    assert [FIRST.read_bytes(), SECOND.read_bytes()] == converted


def test_runs_at_the_same_time_each_keep_their_file(runs, converted):
    with ThreadPoolExecutor(2) as pool:
        assert [path.read_bytes() for path in list(pool.map(nspeed.convert_model, runs))] == converted


def test_a_disk_without_hard_links_serves_too(runs, converted, monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "link", refuse)
    for run in runs:
        nspeed.convert_model(run)
    assert folder_contents(Path()) == {FIRST: converted[0], SECOND: converted[1]}


def test_a_name_that_the_user_gives_is_replaced(runs, converted):
    for run in runs:
        nspeed.convert_model(run, FIRST)
    assert folder_contents(Path()) == {FIRST: converted[1]}


def test_a_full_disk_is_reported_under_the_default_name(runs, monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert_refused(["convert", runs[0]], 1, f"Cannot write {FIRST}: it needs")
