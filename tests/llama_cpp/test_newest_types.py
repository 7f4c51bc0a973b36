"""The types that the gguf package lacks, against libggml, and the files in which llama.cpp's converter writes them."""

import ctypes
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from convert.quantized.test_float_codes import EXPERTS, NVFP4, PER_TENSOR, nvfp4, per_tensor, quantized

import nspeed
from nspeed.convert import open_checkpoint
from nspeed.formats.model_file import ModelFile
from support.conversion import TOKENS, read_all
from support.models.checkpoints import reference_logits, tiny_checkpoint
from support.weights.ggml_data import LOW_BIT, NEWEST, dequantized, random_blocks


@pytest.mark.parametrize("name", [*NEWEST, *LOW_BIT])
def test_the_tests_decoders_are_libggml_s(name):
    if not (found := list(Path(os.environ["LLAMA_CPP_BIN"]).expanduser().glob("libggml-base.*"))):
        pytest.skip("this build has no shared libraries")
    library = ctypes.CDLL(found[0])
    data, values = random_blocks(name, 20, 512), np.empty((20, 512), np.float32)
    decode = getattr(library, f"dequantize_row_{name.lower()}")
    decode(ctypes.c_void_p(data.ctypes.data), ctypes.c_void_p(values.ctypes.data), ctypes.c_int64(values.size))
    np.testing.assert_array_equal(dequantized(name, data), values)


def test_the_converter_s_scales_beside_its_matrices_are_applied(llama_source, tmp_path):
    cases = {"NVFP4": (nvfp4, NVFP4), "F8_E4M3": (per_tensor, PER_TENSOR)}
    # llama.cpp's files of this family do not say whether the scores are normalized.
    sizes = EXPERTS | {"moe_intermediate_size": 64, "norm_topk_prob": True}
    folders = {name: tmp_path / name / "tiny" for name in cases}
    floats = {
        name: quantized(tiny_checkpoint(folder, "qwen3_moe", **sizes), *cases[name]) for name, folder in folders.items()
    }
    script = Path(__file__).with_name("run_converter.py")
    subprocess.run([sys.executable, script, llama_source, *folders.values()], check=True)
    for name, folder in folders.items():
        assert (folder / "theirs.gguf").exists(), (folder / "failure.txt").read_text()
        with ModelFile(folder / "theirs.gguf") as file:
            assert file.weights["blk.0.ffn_up_exps.weight"].format.label == name
            for tensor, values in read_all(open_checkpoint(floats[name])).items():
                if tensor.startswith("blk."):  # It may narrow the others.
                    np.testing.assert_allclose(file.weights[tensor].read(), values, rtol=3e-7, err_msg=tensor)
        expected = reference_logits(floats[name], TOKENS)
        with nspeed.load(folder / "theirs.gguf", threads=1) as model:
            # Rounded activations send a few tokens to another expert.
            errors = np.linalg.norm(model.logits(TOKENS) - expected, axis=1) / np.linalg.norm(expected, axis=1)
        assert np.median(errors) < 0.05
