"""Long prefixes come back from disk after a restart, and change no bit of the output."""

import errno
import logging
import os
import shutil
import stat
import subprocess
import sys
import threading

import numpy as np
import pytest

import nspeed
from nspeed.runtime.cache import disk_cache
from nspeed.runtime.cache.prompt_folder import PromptFolder
from support.conversion import edited_tensors
from support.generation import assert_no_page_is_held
from support.models.checkpoints import SIZES, tiny_checkpoint
from support.models.encoder_decoders import write_t5
from support.models.gated_delta import write_text
from support.models.mamba2 import write_granite

TEXT = np.random.default_rng(0).integers(8, 256, 1500).tolist()
PROMPT = TEXT[:700]
FEW = {"max_new_tokens": 8, "min_new_tokens": 8, "logprobs": True}
LONG = {"max_position_embeddings": 2048}
WINDOWS = {"use_sliding_window": True, "sliding_window": 150, "layer_types": ["sliding_attention", "full_attention"]}
WRITERS = {
    "plain": lambda folder: tiny_checkpoint(folder, **LONG),
    "windowed": lambda folder: tiny_checkpoint(folder, "qwen2", **SIZES["llama"] | LONG | WINDOWS),
    "hybrid": lambda folder: write_text(folder, linear_key_head_dim=128, linear_value_head_dim=64, **LONG),
}


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    folders = {name: write(tmp_path_factory.mktemp(name)) for name, write in WRITERS.items()}
    return {name: nspeed.convert_model(folder, folder / "f32.gguf") for name, folder in folders.items()}


@pytest.fixture
def path(paths):
    return paths["plain"]


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "prompts"


def restarted(path, folder, prompt=PROMPT, salt=b"", **options):
    """How many tokens a newly loaded model reuses. It must answer as one without any cache does."""
    with nspeed.load(path, threads=1, prompt_cache=folder, **options) as model:
        model.generator.prefixes = model.generator.prefixes.salted(salt)
        result = model.generate(prompt, **FEW)
        assert_no_page_is_held(model)
    with nspeed.load(path, threads=1, prefix_cache=False, memory_dtype=options.get("memory_dtype", "auto")) as fresh:
        assert result.logprobs == fresh.generate(prompt, **FEW).logprobs
    return result.timings.reused_tokens


def files(folder, pattern="*"):
    return sorted(one for one in folder.rglob(pattern) if one.is_file())


@pytest.mark.parametrize("memory_dtype", ["f32", "f16", "int8"])
@pytest.mark.parametrize(
    ("name", "same", "parted"), [("plain", 640, 384), ("windowed", 640, 384), ("hybrid", 693, 288)]
)
def test_a_prefix_outlasts_the_process(paths, folder, name, same, parted, memory_dtype):
    options = {"memory_dtype": memory_dtype, "prompt_chunk": 200}
    assert [restarted(paths[name], folder, **options) for _ in range(2)] == [0, same]
    if memory_dtype == "f32":  # The spacing of recurrent states follows the size of a page.
        assert restarted(paths[name], folder, TEXT[:500] + TEXT[:9], **options) == parted


def test_a_model_without_attention_has_only_states(tmp_path, folder):
    checkpoint = write_granite(tmp_path / "model", layer_types=["linear_attention"] * 3, **LONG)
    path = nspeed.convert_model(checkpoint, tmp_path / "f32.gguf")
    assert [restarted(path, folder) for _ in range(2)] == [0, 693]


def test_values_that_need_a_scale_keep_it(tmp_path, folder):
    with edited_tensors(tiny_checkpoint(tmp_path / "model", **LONG)) as tensors:
        # Only the first token's values are too large for f16, so no token that is run tells the cache of scales.
        tensors["model.embed_tokens.weight"][:, 0] = 0
        tensors["model.embed_tokens.weight"][5, 0] = 1
        tensors["model.layers.0.self_attn.v_proj.weight"][:, 0] = 1e5
    path = nspeed.convert_model(tmp_path / "model", tmp_path / "f32.gguf")
    assert [restarted(path, folder, [5, *PROMPT], memory_dtype="f16") for _ in range(2)] == [0, 640]


@pytest.mark.parametrize("name", WRITERS)
def test_what_is_in_memory_is_extended_from_disk(paths, folder, name):
    restarted(paths[name], folder, TEXT)
    with nspeed.load(paths[name], threads=1, prompt_cache=folder) as model:
        model.generate(TEXT[:330], **FEW)
        result = model.generate(TEXT, **FEW)
        assert result.timings.reused_tokens > 1400
        assert_no_page_is_held(model)
    with nspeed.load(paths[name], threads=1) as fresh:
        assert result.logprobs == fresh.generate(TEXT, **FEW).logprobs


def test_a_longer_prompt_writes_only_what_is_new_and_a_short_one_nothing(path, folder):
    restarted(path, folder, TEXT[:200])
    assert not files(folder)
    restarted(path, folder)
    before = {one: one.stat().st_ino for one in files(folder)}
    assert restarted(path, folder, TEXT[:1000]) == 640
    assert ({one: one.stat().st_ino for one in before}, len(files(folder))) == (before, 7)


def test_other_users_files_and_settings_find_nothing(path, folder, tmp_path, monkeypatch):
    own = shutil.copy(path, tmp_path / "model.gguf")
    restarted(own, folder)
    assert [restarted(own, folder, salt=b"ann") for _ in range(2)] == [0, 640]
    assert restarted(own, folder, memory_dtype="bf16") == restarted(own, folder, memory_dtype="f16") == 0
    if nspeed._native.available_isas() != ["scalar"]:
        with monkeypatch.context() as patch:
            patch.setenv("NSPEED_ISA", "scalar")
            assert restarted(own, folder) == 0
    # One weight changes, in a file of the same size and date.
    data, before = bytearray(own.read_bytes()), own.stat()
    data[-1000] ^= 1
    own.write_bytes(data)
    os.utime(own, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert restarted(own, folder) == 0


@pytest.mark.parametrize("exists", [False, True])
def test_only_the_owner_can_read_it(paths, folder, exists):
    umask = os.umask(0)
    try:
        if exists:
            folder.mkdir(0o700)
            (folder / "nspeed-prompts").mkdir(0o777)
        restarted(paths["hybrid"], folder)
    finally:
        os.umask(umask)
    assert {stat.S_IMODE(one.stat().st_mode) for one in (folder, *folder.rglob("*"))} == {0o700, 0o600}


DAMAGE = {
    "a bit": lambda data: data[:99] + bytes([data[99] ^ 1]) + data[100:],
    "cut": lambda data: data[:-5],
    "longer": lambda data: data + b"\0",
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("name", "pattern", "left", "whole"),
    [("plain", "*", 0, 640), ("windowed", "640-*.window", 512, 640), ("hybrid", "693-*.state", 576, 693)],
)
def test_a_damaged_entry_is_dropped_and_written_again(paths, folder, name, pattern, left, whole, damage):
    restarted(paths[name], folder)
    for one in files(folder, pattern):
        one.write_bytes(DAMAGE[damage](one.read_bytes()))
    assert [restarted(paths[name], folder) for _ in range(2)] == [left, whole]


def test_the_least_recently_used_goes_first_and_from_its_end(path, folder):
    (folder / "nspeed-prompts").mkdir(parents=True)
    others = [folder / "notes.txt", folder / "nspeed-prompts" / f"1-{'a' * 32}.jpg"]
    for one in others:
        one.write_text("Not ours.")
    prompts, limit = [[token, *PROMPT] for token in (5, 6, 7, 8)], {"prompt_cache_mb": 1.15}  # 17 blocks.
    assert [restarted(path, folder, prompts[index], **limit) for index in (0, 1, 2, 0, 3)] == [0, 0, 0, 640, 0]
    assert sum(one.stat().st_size for one in files(folder)) <= 1.15e6
    assert [restarted(path, folder, prompt) for prompt in prompts] == [640, 256, 640, 640]
    assert all(one.exists() for one in others)


def test_a_prompt_that_is_larger_than_the_limit_keeps_its_start(paths, folder):
    assert [restarted(paths["hybrid"], folder, TEXT, prompt_cache_mb=1) for _ in range(2)] == [0, 864]
    assert sum(one.stat().st_size for one in files(folder)) <= 1e6


def test_two_processes_share_a_folder_and_write_as_they_exit(path, folder):
    script = (
        "import nspeed, sys; model = nspeed.load(sys.argv[1], threads=1, prompt_cache=sys.argv[2])\n"
        f"model.generate({TEXT}, max_new_tokens=1)"
    )
    runs = [subprocess.Popen([sys.executable, "-c", script, path, folder], stderr=subprocess.PIPE) for _ in range(2)]
    assert [(run.communicate()[1], run.returncode) for run in runs] == [(b"", 0)] * 2
    assert len(files(folder)) == 11
    assert restarted(path, folder, TEXT) == 1408


def test_a_kill_while_writing_loses_only_the_rest_and_leaves_nothing_for_good(path, folder):
    script = (
        "import nspeed, os, pathlib, sys; move = pathlib.Path.replace\n"
        "pathlib.Path.replace = lambda one, to: os._exit(9) if to.name.startswith('512-') else move(one, to)\n"
        f"nspeed.load(sys.argv[1], threads=1, prompt_cache=sys.argv[2]).generate({PROMPT}, max_new_tokens=1)"
    )
    assert subprocess.run([sys.executable, "-c", script, path, folder]).returncode == 9
    assert len(files(folder, "*.partial")) == 1
    assert [restarted(path, folder, prompt_cache_mb=limit) for limit in (None, 1)] == [384, 640]
    restarted(path, folder, TEXT[1:], prompt_cache_mb=1)
    assert not files(folder, "*.partial")


@pytest.mark.parametrize(("module", "name"), [(disk_cache, "__version__"), (nspeed._native, "__file__")])
def test_another_release_or_build_finds_nothing(path, folder, monkeypatch, module, name):
    restarted(path, folder)
    monkeypatch.setattr(module, name, __file__)
    assert restarted(path, folder) == 0


def test_a_disk_that_hangs_delays_no_reply(path, folder, monkeypatch):
    go_on, write = threading.Event(), PromptFolder._write
    monkeypatch.setattr(PromptFolder, "_write", lambda *arguments: go_on.wait(120) and write(*arguments))
    with nspeed.load(path, threads=1, prompt_cache=folder) as model:
        model.generate([PROMPT, TEXT[100:]], **FEW)
        assert not files(folder)
        go_on.set()
    assert restarted(path, folder) == 640


def test_a_full_disk_costs_one_warning(path, folder, monkeypatch, caplog):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(PromptFolder, "_write", full)
    with caplog.at_level(logging.WARNING, "nspeed"):
        restarted(path, folder)
    assert caplog.text.count("No space left") == 1


def test_what_cannot_work_is_refused(path, folder, tmp_path):
    t5 = nspeed.convert_model(write_t5(tmp_path / "t5"), tmp_path / "t5.gguf")
    (tmp_path / "nspeed-prompts").symlink_to(tmp_path / "t5")
    for model, options, words in [
        (path, {"prompt_cache": path}, "not a folder"),
        (path, {"prompt_cache": True}, "path of a folder"),
        (path, {"prompt_cache": tmp_path}, "is a link"),
        (path, {"prompt_cache_mb": 5}, "Name one with prompt_cache"),
        (path, {"prompt_cache": folder, "prompt_cache_mb": 0}, "prompt_cache_mb cannot be 0"),
        (path, {"prompt_cache": folder, "prefix_cache": False}, "prefix_cache keeps"),
        (t5, {"prompt_cache": folder}, "not simply causal"),
    ]:
        with pytest.raises(nspeed.Error, match=words):
            nspeed.load(model, threads=1, **options)
