"""What ns-quantize makes of an embedder."""

import numpy as np
import pytest

import nspeed
from nspeed.errors import OptionError
from nspeed.formats.model_file import ModelFile
from support.models.encoders import TEXTS, converted, save_encoder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_encoder(tmp_path_factory.mktemp("embedder"), dense=[{"in_features": 64, "out_features": 32}])


def labels(path):
    with ModelFile(path) as file:
        return {name.removesuffix(".weight"): weight.format.label for name, weight in file.weights.items()}


def rotations(path):
    with ModelFile(path) as file:
        return {weight.transform.hadamard for weight in file.weights.values() if weight.transform}


def test_the_default_is_rotated_int7_with_the_small_parts_in_floats(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = nspeed.quantize_model(folder)
    found = labels(path)
    assert "-int7-g128" in path.name
    assert [found[name][:4] for name in ("token_embd", "blk.0.attn_q", "blk.1.ffn_down")] == ["int8", "int7", "int7"]
    assert rotations(path) == {32, 64}
    assert {found[name] for name in ("position_embd", "token_types", "dense_2")} == {"f32"}
    with nspeed.load(path, threads=1) as model, converted(folder) as exact:
        assert np.sum(model.embed(TEXTS) * exact.embed(TEXTS), axis=1).min() > 0.995


@pytest.mark.parametrize(
    ("options", "label"),
    [
        ({"weight_dtype": "int4"}, "int4"),
        ({"weight_dtype": "int8"}, "int8 g128"),
        ({"method": "rtn"}, "int8 g32"),
        ({"use_ggml": True}, "q8_0"),
        ({"group_size": 64}, "int7 g64"),
    ],
)
def test_options_are_followed(folder, tmp_path, options, label):
    assert (
        labels(nspeed.quantize_model(folder, tmp_path / "a.gguf", **options))["blk.0.attn_q"].lower().startswith(label)
    )


@pytest.mark.parametrize(
    "options", [{"method": "rtn"}, {"precision": "q8_0"}, {"use_ggml": True}, {"weight_dtype": "fp16"}]
)
def test_named_formats_are_not_rotated(folder, tmp_path, options):
    assert not rotations(nspeed.quantize_model(folder, tmp_path / "a.gguf", **options))


@pytest.mark.parametrize(
    ("options", "warns"),
    [
        ({}, False),
        ({"weight_dtype": "fp16"}, False),
        ({"precision": "q8_0"}, False),
        ({"weight_dtype": "int4"}, True),
        ({"precision": "q4_0"}, True),
    ],
)
def test_few_bits_get_a_warning(folder, tmp_path, caplog, options, warns):
    nspeed.quantize_model(folder, tmp_path / "a.gguf", **options)
    assert ("results drift" in caplog.text) == warns


def test_the_tag_that_loading_suggests_gives_the_default_file(folder, tmp_path, caplog):
    with caplog.at_level("INFO", "nspeed"), nspeed.load(folder, threads=1):
        assert "add :int7 to its name" in caplog.text
    default = nspeed.quantize_model(folder, tmp_path / "a.gguf")
    with nspeed.load(f"{folder}:int7", threads=1) as tagged, nspeed.load(default, threads=1) as model:
        np.testing.assert_array_equal(tagged.embed(TEXTS), model.embed(TEXTS))


def test_a_recipe_gives_the_same_file(folder, tmp_path):
    first = nspeed.quantize_model(folder, tmp_path / "a.gguf", save_recipe=tmp_path / "recipe.json")
    assert (
        nspeed.quantize_model(folder, tmp_path / "b.gguf", recipe=tmp_path / "recipe.json").read_bytes()
        == first.read_bytes()
    )


@pytest.mark.parametrize("options", [{"method": "gptq"}, {"method": "smoothquant"}, {"target_size": 10**5}])
def test_calibration_is_refused(folder, tmp_path, options):
    with pytest.raises(OptionError, match="embedders and rerankers"):
        nspeed.quantize_model(folder, tmp_path / "a.gguf", **options)


def test_pooling_is_for_a_checkpoint(tmp_path):
    bare = save_encoder(tmp_path / "bare", pooling=None)
    with nspeed.load(nspeed.quantize_model(bare, tmp_path / "a.gguf", pooling="cls"), threads=1) as model:
        assert model.embed(TEXTS).shape == (len(TEXTS), 64)
    with pytest.raises(OptionError, match="for a checkpoint"):
        nspeed.quantize_model(nspeed.convert_model(bare, tmp_path / "b.gguf", pooling="cls"), pooling="mean")
