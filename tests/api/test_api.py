import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import nspeed
from support.models.checkpoints import reference_logits, tiny_checkpoint


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("api") / "tiny")


@pytest.fixture(autouse=True)
def empty_current_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_importing_the_package_loads_no_dependency():
    script = "import sys, nspeed; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()
    assert {name for name in modules if name.startswith(("nspeed", "numpy", "click"))} == {"nspeed", "nspeed.errors"}


@pytest.mark.parametrize(("setup", "expected"), [("pass", ""), ("logging.basicConfig(format='%(message)s')", "Hm\n")])
def test_warnings_are_printed_only_if_the_app_asks(setup, expected):
    script = f"import logging, nspeed; {setup}; logging.getLogger('nspeed').warning('Hm')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == expected


def test_every_exported_name_exists():
    assert all(hasattr(nspeed, name) and name in dir(nspeed) for name in nspeed.__all__)
    assert not hasattr(nspeed, "model_path")


def test_convert_quantize_and_generate_in_silence(checkpoint, capfd):
    calls = []
    f32 = nspeed.convert_model(checkpoint, progress=lambda done, total: calls.append(done / total))
    small = nspeed.quantize_model(
        f32, group_size=32, calib_iters=1, progress=lambda done, total: calls.append(done / total)
    )
    with nspeed.load(small, threads=1) as model:
        result = model.generate("Once upon a time", max_new_tokens=4)
    assert (f32, small) == (Path("tiny-f32.gguf"), Path("tiny-int4-g32.gguf"))
    assert isinstance(model, nspeed.Model)
    assert isinstance(result, nspeed.Result)
    assert len(result.token_ids) == 4
    assert calls.count(1) >= 2
    assert capfd.readouterr() == ("", "")


def test_a_folder_loads_with_transformers_logits(checkpoint):
    with nspeed.load(checkpoint) as model:
        np.testing.assert_allclose(model.logits([5, 80, 300]), reference_logits(checkpoint, [5, 80, 300]), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("a-F16.gguf", "a"), ("ne-f32.bin", "ne"), ("Llama-3.2", "Llama-3.2"), ("a-f32-tuned.gguf", "a-f32-tuned")],
)
def test_the_quantized_name_drops_the_float_type(checkpoint, name, expected):
    assert nspeed.quantize_model(nspeed.convert_model(checkpoint, name), method="rtn") == Path(
        f"{expected}-int4-g128.gguf"
    )


@pytest.mark.parametrize(("given", "meant"), [("FLOAT8_E5M2", "fp8_e5m2"), ("half", "f16"), ("bfloat16", "bf16")])
def test_the_cache_type_takes_its_long_names(checkpoint, given, meant):
    with nspeed.load(checkpoint, threads=1, memory_dtype=given) as model:
        assert model.engine.memory_dtype == meant


@pytest.mark.parametrize("function", ["convert_model", "quantize_model", "load"])
def test_an_unknown_option_or_no_model_raises(checkpoint, function):
    with pytest.raises(nspeed.OptionError, match=r"n_threads.*revision"):
        getattr(nspeed, function)(checkpoint, n_threads=2)
    with pytest.raises(nspeed.OptionError, match="hub id"):
        getattr(nspeed, function)(None)
    assert not list(Path().iterdir())


@pytest.mark.parametrize("function", ["quantize_model", "load"])
@pytest.mark.parametrize("option", [{"revision": "main"}, {"threads": 0}, {"threads": "2"}])
def test_a_bad_option_for_a_file_raises(checkpoint, function, option):
    with pytest.raises(nspeed.OptionError, match=next(iter(option))):
        getattr(nspeed, function)(nspeed.convert_model(checkpoint), **option)
