import errno
import os
import subprocess
import sys
import tracemalloc

import gguf
import ml_dtypes
import numpy as np
import pytest

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import BF16, F32, I8
from nspeed.formats.gguf.writer import StoredTensor, write_gguf
from support.systems import posix_only
from support.weights.gguf_files import package_file

VALUES = np.arange(30, dtype=np.float32).reshape(6, 5)


def stored(name="w", shape=(6, 5), ggml_type=F32, chunks=lambda: [VALUES]):
    return StoredTensor(name, shape, ggml_type, chunks)


@pytest.fixture
def existing(tmp_path):
    path = tmp_path / "model.gguf"
    path.write_bytes(b"precious")
    return path


def assert_untouched(existing):
    assert existing.read_bytes() == b"precious"
    assert list(existing.parent.iterdir()) == [existing]


def test_the_bytes_are_those_that_the_gguf_package_writes(tmp_path):
    def fill(writer):
        writer.add_uint32("count", 7)
        writer.add_float32("eps", 1e-5)
        writer.add_bool("flag", True)
        writer.add_int64("long", -1)
        writer.add_float64("double", 0.1)
        writer.add_array("texts", ["é", ""])
        writer.add_array("numbers", [1, -2])
        writer.add_tensor("a", VALUES.T.copy())
        writer.add_tensor(
            "b", VALUES.astype(ml_dtypes.bfloat16).view(np.uint8), raw_dtype=gguf.GGMLQuantizationType.BF16
        )

    metadata = {"general.architecture": "test", "count": 7, "eps": 1e-5, "flag": True, "long": np.int64(-1)}
    metadata |= {"double": np.float64(0.1), "texts": ["é", ""], "numbers": np.array([1, -2], np.int32)}
    tensors = [
        stored("a", (5, 6), chunks=lambda: [VALUES.T[:2], VALUES.T[2:2], VALUES.T[2:]]),
        stored("b", ggml_type=BF16, chunks=lambda: [VALUES.astype(ml_dtypes.bfloat16)]),
    ]
    calls = []
    write_gguf(tmp_path / "ours", metadata, tensors, lambda *call: calls.append(call))
    assert (tmp_path / "ours").read_bytes() == package_file(tmp_path / "theirs", fill).read_bytes()
    assert calls == [(48, 180), (48, 180), (120, 180), (180, 180)]


def test_metadata_that_was_read_writes_back_unchanged(tmp_path):
    metadata = {"small": np.int8(-3), "none": np.array([], np.uint16), "no_texts": [], "not_utf8": ["\udcff"]}
    write_gguf(tmp_path / "a", metadata | {"flags": np.array([True, False]), "general.alignment": 64}, [stored()])
    with GgufFile(tmp_path / "a") as file:
        assert "general.alignment" not in file.metadata
        assert file.metadata["not_utf8"] == ["\udcff"]
        write_gguf(tmp_path / "b", file.metadata, [stored()])
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_memory_holds_a_chunk_and_not_the_file(tmp_path):
    big = stored(shape=(64, 1 << 18), ggml_type=I8, chunks=lambda: (np.ones(1 << 18, np.int8) for _ in range(64)))
    tracemalloc.start()
    write_gguf(tmp_path / "big", {}, [big])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < big.nbytes / 8


@pytest.mark.parametrize(
    ("metadata", "tensors", "message"),
    [
        ({}, [stored("n" * 64)], "1 to 63 bytes"),
        ({}, [stored(), stored()], "two tensors named w"),
        ({}, [stored(shape=(1, 1, 1, 6, 5))], "5 dimensions"),
        ({}, [stored(ggml_type=4)], "unknown tensor type 4"),
        ({}, [stored(ggml_type=2)], "multiple of 32"),
        ({}, [stored(shape=(7, 5))], "w came with 120 of the 140 bytes"),
        ({}, [stored(shape=(5, 5))], "w came with more than the 100 bytes"),
        ({"a": [["x"]]}, [], "a is not text"),
        ({"a": np.ones((2, 2))}, [], "a is not text"),
        ({"a": -1}, [], "a is -1"),
        ({"a": "\ud800"}, [], "not valid Unicode"),
        ({"": 1}, [], "the name ''"),
        ({}, [stored(shape=(2**24, 2**24), ggml_type=I8)], r"it needs 281,475\.0 GB, and the disk has"),
    ],
)
def test_what_cannot_be_written_is_refused(existing, metadata, tensors, message):
    with pytest.raises(ModelFileError, match=message):
        write_gguf(existing, metadata, tensors)
    assert_untouched(existing)


@pytest.mark.parametrize("failure", [KeyboardInterrupt(), MemoryError(), OSError(errno.EIO, "the source failed")])
def test_a_failure_in_the_source_passes_through_and_loses_nothing(existing, failure):
    def chunks():
        yield VALUES[:1]
        raise failure

    with pytest.raises(type(failure)):
        write_gguf(existing, {}, [stored(chunks=chunks)])
    assert_untouched(existing)


@pytest.mark.parametrize("size", [100, 100_000])
def test_a_disk_that_takes_no_more_loses_nothing(existing, size):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, limits[1]))
    try:
        with pytest.raises(ModelFileError, match=r"Cannot write .*model\.gguf: File too large"):
            write_gguf(existing, {}, [stored(shape=(size,), chunks=lambda: [np.ones(size, np.float32)])])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert_untouched(existing)


def test_a_disk_found_full_at_the_sync_loses_nothing(existing, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ModelFileError, match="Free some space"):
        write_gguf(existing, {}, [stored()])
    assert_untouched(existing)


@pytest.mark.parametrize(
    ("limit", "metadata"),
    [
        ("MAX_TEXT_BYTES", {"a": "ééé"}),
        ("MAX_ARRAY_BYTES", {"a": np.ones(2, np.int32)}),
        ("MAX_LISTED_TEXTS", {"a": ["x"] * 3, "b": ["y"] * 3}),
    ],
)
def test_what_the_reader_would_refuse_is_not_written(existing, monkeypatch, limit, metadata):
    monkeypatch.setattr(f"nspeed.limits.{limit}", 5)
    with pytest.raises(ModelFileError, match="the limit is 5"):
        write_gguf(existing, metadata, [stored()])
    assert_untouched(existing)


STALLED_WRITER = """
import sys
import numpy as np
from nspeed.formats.gguf.writer import StoredTensor, write_gguf

def chunks():
    yield np.ones(50_000, np.float32)
    print("midway", flush=True)
    sys.stdin.read()

write_gguf(sys.argv[1], {}, [StoredTensor("w", (100_000,), 0, chunks)])
"""


def test_a_killed_writer_loses_nothing_and_the_next_run_cleans_up(existing):
    command = [sys.executable, "-c", STALLED_WRITER, existing]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        assert writer.stdout.readline() == b"midway" + os.linesep.encode()
        (leftover,) = set(existing.parent.iterdir()) - {existing}
        write_gguf(existing.with_name("other.gguf"), {}, [stored()])
        writer.kill()
    assert leftover.exists(), "a live writer's file was removed"
    assert leftover.suffix != ".gguf"
    assert existing.read_bytes() == b"precious"

    write_gguf(existing, {}, [stored()])
    assert {path.name for path in existing.parent.iterdir()} == {"model.gguf", "other.gguf"}
    assert np.array_equal(gguf.GGUFReader(existing).tensors[0].data, VALUES)


@posix_only
def test_a_bad_target_is_refused_before_any_work(tmp_path):
    os.mkfifo(tmp_path / "fifo")
    targets = {".": "it is a folder", "missing/m.gguf": "no folder", "fifo": "pipe or a device", "n" * 300: "too long"}
    for name, message in targets.items():
        with pytest.raises(ModelFileError, match=message):
            write_gguf(tmp_path / name, {}, [stored(chunks=lambda: pytest.fail("the tensor was read"))])
    assert [path.name for path in tmp_path.iterdir()] == ["fifo"]


def test_a_folder_without_write_permission_is_named(existing, monkeypatch):
    def denied(*arguments):  # Permission bits do not bind root, which often runs the tests.
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))

    with monkeypatch.context() as patch, pytest.raises(ModelFileError, match=r"model\.gguf: Permission denied"):
        patch.setattr("nspeed.utils.files.shared", denied)
        write_gguf(existing, {}, [stored()])
    assert_untouched(existing)


@posix_only
def test_the_file_follows_the_umask_and_a_link(existing):
    link = existing.with_name("link.gguf")
    link.symlink_to(existing)
    previous = os.umask(0o027)
    try:
        write_gguf(link, {}, [stored()])
    finally:
        os.umask(previous)
    assert link.is_symlink()
    assert existing.read_bytes().startswith(b"GGUF")
    assert existing.stat().st_mode & 0o777 == 0o640
