import os
import struct
import zipfile
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.spec import GGML_TYPES
from support.systems import posix_only
from support.weights.gguf_files import key, package_file, packed_file, string, tensor

WEIGHTS = np.random.default_rng(0).standard_normal((3, 64), dtype=np.float32)


def fill(writer):
    for kind in ("uint8", "int8", "uint16", "int16", "uint32", "int32", "uint64", "int64", "float32", "float64"):
        getattr(writer, f"add_{kind}")(kind, 100 if kind.startswith("u") else -100)
    writer.add_bool("flag", True)
    writer.add_string("text", "naïve 🙂")
    writer.add_array("texts", ["a", "", "中"])
    writer.add_array("numbers", [1, -2, 3])
    writer.add_tensor("vector", WEIGHTS[0, :5].astype(np.float16))
    kind = gguf.GGMLQuantizationType.Q4_0
    writer.add_tensor("blocks", gguf.quantize(WEIGHTS, kind), raw_dtype=kind)
    writer.add_tensor("cube", WEIGHTS.reshape(3, 4, 16))


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    return package_file(tmp_path_factory.mktemp("sample") / "sample.gguf", fill)


def assert_reads_as_the_package_does(path):
    expected = gguf.GGUFReader(path)
    with GgufFile(path) as file:
        fields = {name: field for name, field in expected.fields.items() if not name.startswith("GGUF.")}
        assert list(file.metadata) == list(fields)
        for name, field in fields.items():
            value = file.metadata[name]
            if isinstance(value, np.generic | np.ndarray):
                assert value.dtype == field.parts[-1].dtype
                value = value.tolist()
            assert value == field.contents()
        assert list(file.tensors) == [stored.name for stored in expected.tensors]
        for stored in expected.tensors:
            info = file.tensors[stored.name]
            assert info.shape == tuple(stored.shape[::-1])
            assert (info.ggml_type, info.offset) == (stored.tensor_type, stored.data_offset)
            assert file.mapped(stored.name).tobytes() == stored.data.tobytes()
            assert file.read(stored.name, 1, 7).tobytes() == stored.data.tobytes()[1:7]


def test_every_value_type_and_tensor_reads_as_in_the_gguf_package(sample):
    assert_reads_as_the_package_does(sample)


def test_version_2_reads(sample, tmp_path):
    (tmp_path / "v2").write_bytes(b"GGUF\2" + sample.read_bytes()[5:])
    assert_reads_as_the_package_does(tmp_path / "v2")


def test_a_vocabulary_from_llama_cpp_reads(shared_data):
    assert_reads_as_the_package_does(shared_data / "vocab" / "ggml-vocab-llama-spm.gguf")


def test_block_sizes_are_those_of_the_gguf_package():
    known = {kind: sizes for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind in GGML_TYPES}
    assert len(known) > 25
    for kind, sizes in known.items():
        ours = GGML_TYPES[kind]
        assert (ours.name, ours.block_values, ours.block_bytes) == (kind.name, *sizes)


def test_views_and_metadata_outlive_the_file(sample):
    with GgufFile(sample) as file:
        view = file.mapped("cube")
    assert view.tobytes() == WEIGHTS.tobytes()
    assert not view.flags.writeable
    assert file.metadata["texts"] == ["a", "", "中"]
    for use in (lambda: file.read("cube", 0, 4), lambda: file.mapped("cube")):
        with pytest.raises(ModelFileError, match="closed"):
            use()


def test_threads_read_their_own_ranges(sample):
    starts = list(range(700)) * 3
    with GgufFile(sample) as file, ThreadPoolExecutor(4) as pool:
        pieces = list(pool.map(lambda start: file.read("cube", start, start + 9).tobytes(), starts))
    assert pieces == [WEIGHTS.tobytes()[start : start + 9] for start in starts]


def test_a_read_stays_inside_its_tensor(sample):
    with GgufFile(sample) as file, pytest.raises(IndexError):
        file.read("vector", 0, 11)


@posix_only  # Windows lets no mapped file shrink.
def test_a_file_that_shrinks_while_open_is_an_error(tmp_path):
    path = package_file(tmp_path / "m.gguf", fill)
    with GgufFile(path) as file:
        os.truncate(path, 100)
        with pytest.raises(ModelFileError, match="cut short"):
            file.read("cube", 0, 4)


def test_a_file_cut_at_any_offset_says_so(sample, tmp_path):
    path = tmp_path / "cut.gguf"
    path.write_bytes(sample.read_bytes())
    for size in range(path.stat().st_size - 1, 0, -1):
        os.truncate(path, size)
        with pytest.raises(ModelFileError, match=r"cut\.gguf is cut short"):
            GgufFile(path)


def test_a_cut_file_reports_both_sizes(tmp_path):
    (tmp_path / "m.gguf").write_bytes(packed_file(tensors=[tensor(dimensions=(1000, 69600))], data_bytes=1_500_000))
    with pytest.raises(ModelFileError, match=r"it has 1\.5 MB of the 278\.4 MB that its header lists"):
        GgufFile(tmp_path / "m.gguf")


def alignment(value, value_type=4):
    return [key(b"general.alignment", value_type, struct.pack("<I", value))]


BAD_FILES = {
    "is empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "web page": b"\n<!DOCTYPE html><html>",
    "safetensors file": safetensors.numpy.save({"w": WEIGHTS}),
    "older GGML format.*Convert the checkpoint again": struct.pack("<I60x", 0x67676D6C),
    "older GGMF format.*Convert the checkpoint again": struct.pack("<I60x", 0x67676D66),
    "older GGJT format.*Convert the checkpoint again": struct.pack("<I60x", 0x67676A74),
    "not a GGUF model file": b"hello",
    "older GGUF version 1": packed_file(version=1),
    "version 4.*Upgrade": packed_file(version=4),
    "tensor type 99": packed_file(tensors=[tensor(ggml_type=99)]),
    "tensors, and the limit": packed_file(counts=(2**63, 0)),
    "keys, and the limit": packed_file(counts=(0, 2**63)),
    "bytes for a key": packed_file([struct.pack("<Q", 2**64 - 1)]),
    "not valid as a key": packed_file([key(b"\x1b[2J", 0, b"\0")]),
    "key a twice": packed_file([key(b"a", 0, b"\0")] * 2),
    "unknown value type 13": packed_file([key(b"a", 13, b"")]),
    "nested array": packed_file([key(b"a", 9, struct.pack("<IQ", 9, 1))]),
    "bytes for a,": packed_file([key(b"a", 9, struct.pack("<IQ", 4, 2**62))]),
    "bytes for b,": packed_file([key(b"b", 8, struct.pack("<Q", 2**64 - 1))]),
    "claims more than the limit": packed_file([key(b"a", 9, struct.pack("<IQQ", 8, 2, 2**64 - 1) + string(b""))]),
    "bytes for a tensor's name": packed_file(tensors=[tensor(b"n" * 64)]),
    "5 dimensions": packed_file(tensors=[tensor(dimensions=(1,) * 5)]),
    r"impossible shape \[0, 8\]": packed_file(tensors=[tensor(dimensions=(8, 0))]),
    "impossible shape": packed_file(tensors=[tensor(dimensions=(2**16,) * 4)]),
    "Q4_0 needs a multiple of 32": packed_file(tensors=[tensor(dimensions=(16, 2), ggml_type=2)]),
    "tensor w twice": packed_file(tensors=[tensor(), tensor(offset=32)]),
    "multiple of 32 bytes": packed_file(tensors=[tensor(offset=4)]),
    "b overlaps a": packed_file(tensors=[tensor(b"b", offset=32), tensor(b"a", (16,))]),
    "cut short": packed_file(tensors=[tensor(offset=2**64 - 32)]),
    "general.alignment": packed_file(alignment(0)),
    "not a power of two": packed_file(alignment(48)),
    "alignment is not": packed_file(alignment(32, value_type=6)),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_is_named_for_what_it_is(tmp_path, message):
    (tmp_path / "m.gguf").write_bytes(BAD_FILES[message])
    with pytest.raises(ModelFileError, match=rf"m\.gguf .*{message}"):
        GgufFile(tmp_path / "m.gguf")


@posix_only
def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "a")
    with pytest.raises(ModelFileError, match="pipe"):
        GgufFile(tmp_path / "a")


def test_other_things_at_the_path_are_named(tmp_path):
    with zipfile.ZipFile(tmp_path / "b", "w") as archive:
        archive.writestr("data.pkl", "")
    package_file(tmp_path / "c", fill, endianess=gguf.GGUFEndian.BIG)
    for name, message in {"b": "zip", "c": "big-endian", "d": "does not exist", ".": "folder"}.items():
        with pytest.raises(ModelFileError, match=message):
            GgufFile(tmp_path / name)


@given(st.lists(st.tuples(st.integers(4, 600), st.integers(0, 255)), min_size=1, max_size=3))
def test_a_corrupt_header_is_refused_or_stays_in_bounds(sample, changes):
    data = bytearray(sample.read_bytes())
    for position, byte in changes:
        data[position] = byte
    path = sample.with_name("corrupt.gguf")
    path.write_bytes(data)
    try:
        file = GgufFile(path)
    except ModelFileError:
        return
    with file:
        assert len(dict(file.metadata)) == len(file.metadata)
        assert all(file.mapped(name).size == info.nbytes for name, info in file.tensors.items())
