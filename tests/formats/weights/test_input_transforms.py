"""Input transforms, and tensors that are quantized already, in NumPy and in files."""

import json
from dataclasses import fields, replace
from functools import partial

import gguf
import numpy as np
import pytest

from nspeed.errors import ModelFileError
from nspeed.formats.gguf.reader import GgufFile
from nspeed.formats.gguf.writer import StoredTensor, write_gguf
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import QuantizedTensor, save_model
from nspeed.formats.source import ModelSource
from nspeed.formats.weights import codes
from nspeed.formats.weights.format_metadata import WEIGHTS_KEY
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.transforms import InputTransform
from nspeed.formats.weights.weight_format import Plain, Tiled
from support.weights.transforms import dense, quantized, random_transform

INT4 = Tiled("int4", 4, 32, bias=8)
FORMATS = [INT4, replace(INT4, offset="zero_point"), BLOCK_FORMATS["Q4_0"], BLOCK_FORMATS["Q4_K"]]


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def saved(path, **tensors):
    save_model(path, ModelSource({}, tensors), dict.fromkeys(tensors, Plain("f16")))
    return path


@pytest.mark.parametrize("hadamard", [0, 16, 64, 128, 256])
@pytest.mark.parametrize(("order", "scales"), [(False, False), (True, False), (False, True), (True, True)])
def test_a_transform_is_its_dense_matrix(rng, hadamard, order, scales):
    transform = random_transform(512, rng, order=order, scales=scales, hadamard=hadamard)
    x, w = rng.normal(size=(2, 2, 3, 512)).astype(np.float32)
    matrix = dense(transform, 512)
    np.testing.assert_allclose(transform.inputs(x), x @ matrix.T, atol=1e-5)
    np.testing.assert_allclose(transform.restore(w), w @ matrix, atol=1e-5)
    np.testing.assert_allclose(transform.weights(w) @ matrix, w, atol=1e-5)
    assert transform.inputs(x).dtype == np.float32


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.label)
@pytest.mark.parametrize("shape", [(37, 256), (3, 20, 256)])
def test_codes_and_packed_bytes_are_written_as_they_are(tmp_path, rng, form, shape):
    values, transform = rng.normal(size=shape), random_transform(256, rng, hadamard=64)
    tensor = quantized(values, form, transform)
    data = codes.pack(form, tensor.codes(0, tensor.matrix().shape[0])).ravel()
    spilled = QuantizedTensor.of(shape, form, partial(codes.unpack_rows, form, 256, lambda i, j: data[i:j]), transform)
    path = saved(tmp_path / "codes.gguf", w=tensor)
    assert saved(tmp_path / "packed.gguf", w=spilled).read_bytes() == path.read_bytes()
    np.testing.assert_allclose(spilled.matrix().rows(5, 19), tensor.matrix().rows(5, 19), atol=1e-5)
    with ModelFile(path) as file:
        assert list(file.weights) == list(file.source().tensors) == ["w"]
        assert file.weights["w"].format == form
        np.testing.assert_allclose(file.weights["w"].read(), tensor.read(), atol=1e-5)
        assert np.linalg.norm(file.weights["w"].read() - values) < 0.15 * np.linalg.norm(values)


def test_equal_transforms_are_stored_once(tmp_path, rng):
    signs = InputTransform(scales=rng.choice([-1, 1], 64), hadamard=32)
    transforms = {"q": signs, "k": replace(signs), "o": random_transform(64, rng), "plain": None}
    tensors = {name: quantized(rng.normal(size=(16, 64)), INT4, one) for name, one in transforms.items()}
    path = saved(tmp_path / "m.gguf", **tensors)
    assert [one.tensor_type.name for one in gguf.GGUFReader(path).tensors[4:]] == ["F16", "I16", "F32"]
    with ModelFile(path) as file:
        assert file.weights["q"].transform is file.weights["k"].transform
        assert file.weights["plain"].transform is None


@pytest.mark.parametrize("form", FORMATS[::2], ids=lambda form: form.label)
def test_only_new_files_have_a_format_field_that_the_first_release_refuses(tmp_path, rng, form):
    def new_fields(tensor):
        with GgufFile(saved(tmp_path / "m.gguf", w=tensor)) as file:
            formats = json.loads(file.metadata.get(WEIGHTS_KEY, '{"formats": []}'))["formats"]
        return {name for one in formats for name in one} - {field.name for field in fields(Tiled)[:11]}

    values = rng.normal(size=(16, 64))
    assert not new_fields(quantized(values, form))
    assert new_fields(quantized(values, form, InputTransform(hadamard=16))) == {"transformed"}
    assert new_fields(quantized(values, replace(INT4, activations="per_tensor"))) == {"activations"}


@pytest.mark.parametrize(
    ("entry", "parts", "message"),
    [
        ({}, {"order": np.zeros(64, np.int16)}, "not a permutation"),
        ({}, {"order": np.arange(1, 65, dtype=np.int16)}, "not a permutation"),
        ({}, {"scales": np.zeros(64, np.float32)}, "other than 0"),
        ({}, {"scales": np.full(64, np.nan, np.float32)}, "finite"),
        ({}, {"scales": np.ones(32, np.float32)}, "not 64 numbers"),
        ({"hadamard": 128}, {}, "Hadamard size 128"),
        ({"hadamard": 8}, {}, "Hadamard size 8"),
        ({"hadamard": "16"}, {}, "hadamard is '16'"),
        ({"order": "gone"}, {}, "'gone' is missing"),
        ({"shift": "w"}, {}, "a newer nspeed"),
    ],
)
def test_a_damaged_transform_is_refused(tmp_path, rng, entry, parts, message):
    path = saved(tmp_path / "m.gguf", w=quantized(rng.normal(size=(16, 64)), INT4, random_transform(64, rng)))
    with GgufFile(path) as file:
        document, stored = json.loads(file.metadata[WEIGHTS_KEY]), []
        document["tensors"]["w"]["transform"].update(entry)
        for name, info in file.tensors.items():
            new = next((values for part, values in parts.items() if part in name), None)
            data, shape = (file.read(name, 0, info.nbytes), info.shape) if new is None else (new, new.shape)
            stored.append(StoredTensor(name, shape, info.ggml_type, lambda data=data: [data]))
    write_gguf(path, {WEIGHTS_KEY: json.dumps(document)}, stored)
    with pytest.raises(ModelFileError, match=message):
        ModelFile(path)


def test_what_could_not_be_read_is_not_written(tmp_path, rng):
    good = quantized(rng.normal(size=(16, 64)), INT4)
    with pytest.raises(ModelFileError, match="transform of w"):
        saved(tmp_path / "m.gguf", w=replace(good, transform=InputTransform(scales=np.zeros(64))))
    with pytest.raises(ModelFileError, match="no finite range"):
        saved(tmp_path / "m.gguf", w=replace(good, format=replace(INT4, activations="static")))
    assert not list(tmp_path.iterdir())
