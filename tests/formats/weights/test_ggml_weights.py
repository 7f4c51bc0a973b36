"""Tensors of ggml blocks, from the file to the kernels, against the gguf package."""

import subprocess
import sys

import numpy as np
import pytest

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.writer import write_gguf
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights import codes
from nspeed.runtime.lowering import NativeWeights
from support.kernels import ISAS, matmul, run_op
from support.weights.ggml_data import (
    LOW_BIT,
    NEWEST,
    dequantized,
    random_blocks,
    stored_blocks,
    stored_floats,
    to_codes,
)
from support.weights.gguf_files import package_file

SMALL_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
NATIVE = [*SMALL_BLOCKS, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]


def block_file(folder, name, data):
    write_gguf(folder / "w.gguf", {}, [stored_blocks("w", name, data)])
    return folder / "w.gguf"


def retiled(folder, name, data, threads=1):
    with ModelFile(block_file(folder, name, data)) as file:
        file.retile(threads)
        return file.weights["w"]


def native(weight):
    return NativeWeights({"w": weight}).matrix("w")


def embedded(isa, weight):
    rows, columns = weight.shape
    return run_op(isa, lambda program, _, out: program.embed(native(weight), True, out), [np.zeros((rows, 1))], columns)


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(("rows", "blocks"), [(1, 1), (16, 2), (37, 3)])
def test_panels_equal_the_numpy_packing(tmp_path, name, rows, blocks):
    columns = blocks * (32 if name in SMALL_BLOCKS else 256)
    data = random_blocks(name, rows, columns)
    weight = retiled(tmp_path, name, data)
    padded = np.pad(data, ((0, -rows % 16), (0, 0)))
    np.testing.assert_array_equal(weight.data(), codes.pack(weight.format, to_codes(name, padded, columns)).ravel())


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", [*NATIVE, *LOW_BIT, *NEWEST])
def test_the_kernels_see_the_exact_values(tmp_path, isa, name):
    data = random_blocks(name, 37, 768, largest=1e3)
    weight, values = retiled(tmp_path, name, data), dequantized(name, data)
    np.testing.assert_array_equal(embedded(isa, weight), values)
    with ModelFile(tmp_path / "w.gguf") as file:
        np.testing.assert_array_equal(file.weights["w"].read(), values)

    # Whole numbers with 127 in every group pass through the activations' rounding unchanged.
    x = np.random.default_rng(0).integers(-127, 128, (20, 768)).astype(np.float64)
    x[:, ::16] = 127
    found = matmul(isa, native(weight), x, 37, chunks=[1, 19])
    assert (np.abs(found - x @ values.T) <= 1e-6 * (np.abs(x) @ np.abs(values).T)).all()


@pytest.mark.parametrize("isa", ISAS)
@pytest.mark.parametrize("name", [*LOW_BIT, *NEWEST])
def test_any_number_of_tokens_gives_the_same_bits(tmp_path, isa, name):
    weight = native(retiled(tmp_path, name, random_blocks(name, 70, 512, largest=1e3)))
    x = np.random.default_rng(0).normal(size=(48, 512))
    np.testing.assert_array_equal(matmul(isa, weight, x, 70, chunks=[1, 2, 3, 7, 35]), matmul(isa, weight, x, 70))


def test_nvfp4_is_exact_at_every_scale(tmp_path):
    data = random_blocks("NVFP4", 64, 64)
    data[:, :4] = np.arange(256).reshape(64, 4)
    with ModelFile(block_file(tmp_path, "NVFP4", data)) as file:
        for values in (file.weights["w"].read(), embedded(ISAS[0], file.weights["w"])):
            np.testing.assert_array_equal(values, dequantized("NVFP4", data))


@pytest.mark.parametrize(("name", "columns"), [("NVFP4", 320), ("Q1_0", 384), ("Q2_0", 64), ("F8_E4M3", 21)])
def test_rows_may_end_inside_a_super_group(tmp_path, name, columns):
    data = random_blocks(name, 5, columns)
    np.testing.assert_array_equal(embedded(ISAS[0], retiled(tmp_path, name, data)), dequantized(name, data))


@pytest.mark.parametrize("name", [*LOW_BIT, "NVFP4", "Q1_0", "Q2_0"])
def test_memory_stays_near_the_size_in_the_file(tmp_path, name):
    data = random_blocks(name, 16, 1024)
    with ModelFile(block_file(tmp_path, name, data)) as file:
        announced = file.weights["w"].data_bytes
        assert announced == file.weights["w"].data().nbytes <= 1.23 * data.nbytes


@pytest.mark.parametrize(
    ("scales", "first", "message"),
    [([1, 2, 3], 0, r"w.scale has the shape \[3\]"), ([1, np.inf], 0, "holds NaN"), ([1, 2], 0xFF, "holds NaN")],
)
def test_damaged_fp8_is_named(tmp_path, scales, first, message):
    data = random_blocks("F8_E4M3", 8, 32).reshape(2, 4, 32)
    data[0, 0, 0] = first
    tensors = [stored_blocks("w.weight", "F8_E4M3", data), stored_floats("w.scale", np.array(scales, np.float32))]
    write_gguf(tmp_path / "w.gguf", {}, tensors)
    with pytest.raises(ModelFileError, match=message), ModelFile(tmp_path / "w.gguf") as file:
        file.retile(1)


def test_threads_share_a_large_matrix_without_a_note(tmp_path, caplog):
    data = np.tile(random_blocks("Q4_K", 2100, 512), (17, 1))
    weight = retiled(tmp_path, "Q4_K", data, threads=3)
    np.testing.assert_array_equal(embedded(ISAS[0], weight), dequantized("Q4_K", data))
    assert not caplog.messages


def test_a_type_that_nothing_decodes_is_named(tmp_path):
    path = package_file(tmp_path / "w.gguf", lambda writer: writer.add_tensor("w", np.zeros((2, 32), np.int32)))
    with pytest.raises(ModelFileError, match="holds w as I32"):
        ModelFile(path)


@pytest.mark.parametrize("name", ["Q4_0", "Q4_K", "IQ2_XXS"])
def test_a_scale_that_is_not_finite_names_its_tensor(tmp_path, name):
    data = random_blocks(name, 20, 256)
    data[17, :2] = np.array([np.nan], np.float16).view(np.uint8)
    with pytest.raises(ModelFileError, match="w holds NaN or infinity"):
        retiled(tmp_path, name, data)


PEAK_GROWTH = """
import re, sys
from nspeed.formats.model_file import ModelFile
def kilobytes(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
before = kilobytes("VmRSS")
with ModelFile(sys.argv[1]) as file:
    file.retile(2)
    print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("name", ["Q4_K", "IQ2_XXS"])
def test_the_weights_are_resident_only_once(tmp_path, name):
    panel = random_blocks(name, 16, 4096)
    data = np.tile(panel, ((75 << 20) // panel.nbytes, 1))
    command = [sys.executable, "-c", PEAK_GROWTH, block_file(tmp_path, name, data)]
    assert data.nbytes <= int(subprocess.check_output(command)) < 1.3 * data.nbytes
