"""Tensors of ggml blocks, from the file to the kernels, against the gguf package."""

import subprocess
import sys

import gguf
import numpy as np
import pytest

from nspeed.errors import ModelFileError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights import codes
from nspeed.formats.weights.ggml_blocks import to_codes
from nspeed.runtime.lowering import NativeWeights
from support.kernels import ISAS, matmul, run_op
from support.weights.ggml_data import dequantized, random_blocks
from support.weights.gguf_files import package_file

SMALL_BLOCKS = ["Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0", "IQ4_NL", "MXFP4"]
NATIVE = [*SMALL_BLOCKS, "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS"]
OTHERS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S", "TQ1_0", "TQ2_0"]


def block_file(folder, name, data):
    kind = gguf.GGMLQuantizationType[name]
    return package_file(folder / "w.gguf", lambda writer: writer.add_tensor("w", data, raw_dtype=kind))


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
@pytest.mark.parametrize("name", NATIVE)
def test_the_kernels_see_the_exact_values(tmp_path, isa, name):
    data = random_blocks(name, 37, 768, largest=1e3)
    weight, values = retiled(tmp_path, name, data), dequantized(name, data)
    np.testing.assert_array_equal(embedded(isa, weight), values)

    # Whole numbers with 127 in every group pass through the activations' rounding unchanged.
    x = np.random.default_rng(0).integers(-127, 128, (20, 768)).astype(np.float64)
    x[:, ::16] = 127
    found = matmul(isa, native(weight), x, 37, chunks=[1, 19])
    assert (np.abs(found - x @ values.T) <= 1e-6 * (np.abs(x) @ np.abs(values).T)).all()


@pytest.mark.parametrize("name", OTHERS)
def test_other_types_are_rounded_to_int8_with_a_note(tmp_path, caplog, name):
    data = random_blocks(name, 19, 512, largest=1e3)
    weight, values = retiled(tmp_path, name, data), dequantized(name, data).reshape(19, -1, 32)
    error = np.abs(embedded(ISAS[0], weight).reshape(values.shape) - values)
    assert (error <= np.abs(values).max(axis=2, keepdims=True) / 127 * 0.5001).all()
    assert [f"{name} tensors run as int8" in message for message in caplog.messages] == [True]


def test_threads_share_a_large_matrix_without_a_note(tmp_path, caplog):
    data = random_blocks("Q4_K", 4200, 512)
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
def test_the_weights_are_resident_only_once(tmp_path):
    data = np.tile(random_blocks("Q4_K", 16, 4096), (2048, 1))
    command = [sys.executable, "-c", PEAK_GROWTH, block_file(tmp_path, "Q4_K", data)]
    assert data.nbytes <= int(subprocess.check_output(command)) < 1.3 * data.nbytes
