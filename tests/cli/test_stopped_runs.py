"""A run that cannot finish loses nothing and leaves nothing, and no run writes over what it reads."""

import errno
import json
import os
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

import nspeed
from nspeed.quantize.calibration.store import Store
from nspeed.utils import files as atomic
from support.commands import assert_refused, folder_contents, ns, ns_ok
from support.models.checkpoints import TRAINING_TEXT
from support.systems import linux_only, symlink

OUTPUTS = "--nthread 1 --out_file out.gguf --save_recipe out.json"
SHORT = "--calib_iters 1 --calib_len 16"
RUNS = {
    "convert": "convert {checkpoint} --outfile out.gguf",
    "cache": "inspect {checkpoint}",
    "plain": f"quantize {{f32}} {OUTPUTS} --method rtn",
    "gptq": f"quantize {{f32}} {OUTPUTS} {SHORT} --method gptq",
    "smoothquant": f"quantize {{f32}} {OUTPUTS} {SHORT} --method smoothquant --act_quant_mode static --calib text.txt",
}


@pytest.fixture(autouse=True)
def earlier_files(empty_current_folder, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", "cache")
    Path("text.txt").write_text(TRAINING_TEXT)
    for name in ("out.gguf", "out.json"):
        Path(name).write_text("precious")


@pytest.fixture(params=RUNS)
def run(request, checkpoint, f32_file):
    return [word.format(checkpoint=checkpoint, f32=f32_file) for word in RUNS[request.param].split()]


def files():
    return {path: data for path, data in folder_contents(Path()).items() if data is not False and path.name != "lock"}


def midway(patch, run, action):
    """Do this once, when the command first reports its progress."""
    actions = [action]
    bar = nullcontext(lambda *_: actions and actions.pop()())
    patch.setattr(f"nspeed.cli.{run[0]}.progress_bar", lambda _: bar)


def disk_with(patch, free):
    usage = shutil.disk_usage(".")._replace(free=free)
    patch.setattr(shutil, "disk_usage", lambda _: usage)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_the_folder_as_it_was(run, number, monkeypatch):
    before = files()
    midway(monkeypatch, run, lambda: signal.raise_signal(number))
    assert ns(*run).exit_code == 128 + number
    assert files() == before


def test_the_run_after_a_kill_gives_what_a_first_run_does(run, tmp_path_factory, monkeypatch):
    # A copy of the folder is what a kill at that moment leaves: the same files, and nobody holding them.
    before, killed = files(), tmp_path_factory.mktemp("killed") / "folder"
    midway(monkeypatch, run, lambda: shutil.copytree(".", killed))
    ns_ok(*run)
    finished = files()
    monkeypatch.chdir(killed)
    assert before.items() <= files().items()
    ns_ok(*run)
    assert files() == finished != before


def test_a_disk_that_fills_up_leaves_the_folder_as_it_was(run, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    before = files()
    monkeypatch.setattr(os, "fsync", full)
    result = ns(*run)
    assert (result.exit_code, files()) == (1, before)
    assert "Free some space" in result.stderr
    assert ("NSPEED_CACHE" in result.stderr) == (run[0] == "inspect")


def test_a_disk_without_room_is_found_before_any_work(run, monkeypatch):
    before = files()
    disk_with(monkeypatch, 20_000)
    midway(monkeypatch, run, lambda: pytest.fail("the work began"))
    result = ns(*run)
    assert (result.exit_code, files()) == (1, before)
    assert "the disk has 20.0 kB free" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        {"method": "gptq", "calib": "text.txt"},
        {"method": "best", "calib": "text.txt"},
        {"method": "best", "calib": "text.txt", "weight_dtype": "int2"},
        {"method": "best", "calib": "text.txt", "override": ["blk*=fp16"]},
        {"method": "smoothquant", "weight_dtype": "int8"},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@linux_only
def test_calibration_asks_for_about_the_room_that_it_uses(f32_file, options, monkeypatch):
    asked, sizes, check, sync, close = [], [], atomic._check_space, os.fsync, Store.__exit__

    def measure(*_):
        """The open files in this folder, which includes those without a name."""
        links = [link for link in Path("/proc/self/fd").iterdir() if link.exists()]
        own = [link for link in links if link.is_file() and link.readlink().is_relative_to(Path.cwd())]
        sizes.append(sum({link.stat().st_ino: link.stat().st_size for link in own}.values()))

    monkeypatch.setattr(atomic, "_check_space", lambda *given: (asked.append(sum(given[2:])), check(*given)))
    monkeypatch.setattr(os, "fsync", lambda descriptor: (measure(), sync(descriptor)))
    monkeypatch.setattr(Store, "__exit__", lambda store, *_: (measure(), close(store)))
    nspeed.quantize_model(f32_file, "out.gguf", calib_iters=1, calib_len=16, threads=1, **options)
    assert asked[0] == pytest.approx(max(sizes), rel=0.1)


def test_a_recipe_that_cannot_be_written_says_that_the_model_is(f32_file, monkeypatch):
    run = RUNS["plain"].format(f32=f32_file).split()
    midway(monkeypatch, run, lambda: disk_with(monkeypatch, 0))
    result = ns(*run)
    assert result.exit_code == 1
    assert "out.gguf is written, but not its recipe" in result.stderr
    assert Path("out.gguf").read_bytes().startswith(b"GGUF")
    assert Path("out.json").read_text() == "precious"


@pytest.mark.parametrize("flag", ["--out_file", "--save_recipe"])
@pytest.mark.parametrize("link", [None, symlink, Path.hardlink_to])
def test_no_input_of_quantize_is_an_output(checkpoint, f32_file, flag, link):
    shutil.copytree(checkpoint, "copy")
    Path("copy/vision-lora").mkdir()
    parts = [shutil.copy(f32_file, f"a-0000{number}-of-00002.gguf") for number in (1, 2)]
    for name in ("copy/vision-lora/adapter_config.json", "scales.json"):
        Path(name).write_text("{}")
    ns_ok("quantize", f32_file, "--save_recipe", "recipe.json", "--method", "rtn")
    inputs = {
        parts[1]: [parts[0]],
        "copy/config.json": ["copy"],
        "copy/vision-lora/adapter_config.json": ["copy"],
        "text.txt": [f32_file, "--method", "gptq", "--calib", "text.txt"],
        "scales.json": [f32_file, "--method", "smoothquant", "--act_scales", "scales.json"],
    }
    if flag == "--out_file":
        inputs["recipe.json"] = [f32_file, "--recipe", "recipe.json"]
    for number, (name, arguments) in enumerate(inputs.items()):
        if link:
            link(Path(str(number)), name)
        assert_refused(["quantize", *arguments, flag, number if link else name], 1, "overwrite", str(Path(name)))


def test_a_recipe_can_be_updated_in_place(f32_file):
    ns_ok("quantize", f32_file, *RUNS["gptq"].split()[2:], "--calib", "text.txt")
    before = json.loads(Path("out.json").read_text())
    ns_ok("quantize", f32_file, *OUTPUTS.split(), "--recipe", "out.json", "--calib_iters", 2)
    before["calibration"]["calib_iters"] = 2
    assert json.loads(Path("out.json").read_text()) == before


def test_no_input_of_convert_is_its_output(checkpoint):
    Path("adapter").mkdir()
    for name in ("adapter/adapter_config.json", "config.json", "state.pt"):
        Path(name).write_text("{}")
    for flags in (
        "--lora adapter --outfile adapter/adapter_config.json",
        "--config-file config.json --outfile config.json",
        "--config-file config.json --outfile config.json --verify",
        "--low_precision_checkpoint state.pt --outfile state.pt",
    ):
        assert_refused(["convert", checkpoint, *flags.split()], 1, "overwrite")
