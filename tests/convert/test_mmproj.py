"""A text model's file takes its vision tower from an mmproj file, which is named or found beside it."""

import json
import shutil
from dataclasses import replace

import gguf
import numpy as np
import pytest

import nspeed
from nspeed import ir
from nspeed.convert import open_checkpoint
from nspeed.convert.mmproj import search
from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.formats.save import save_model
from support.commands import ns_json
from support.models.gemma_vision import gemma3, gemma3_mmproj
from support.models.vision import picture
from support.ranks import ns_on_ranks
from support.weights.foreign_files import with_foreign_keys

TEXT, IMAGE = "the <start_of_image> fox", picture(1)
LENGTH = {"max_new_tokens": 4, "min_new_tokens": 4}
F16, Q8_0 = gguf.GGMLQuantizationType.F16, gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    folder = tmp_path_factory.mktemp("root") / "Tiny Gemma"
    original = gemma3(folder)
    return original, nspeed.convert_model(folder, folder / "text.gguf", text_only=True)


@pytest.fixture
def write(checkpoint, tmp_path):
    return lambda file, **options: gemma3_mmproj(tmp_path / file, checkpoint[0], **options)


@pytest.fixture
def text_file(checkpoint, tmp_path):
    return shutil.copy(checkpoint[1], tmp_path / "fox-4b-UD-Q4_K_XL.gguf")


def answer(path, **options):
    with nspeed.load(path, threads=1, **options) as model:
        return model.generate(TEXT, images=IMAGE, logprobs=True, **LENGTH)


def swapped(tensors):
    return {
        name.replace("_up", "_?").replace("_down", "_up").replace("_?", "_down"): one for name, one in tensors.items()
    }


def with_sound(tensors):
    return tensors | {name: np.ones((4, 4), np.float32) for name in ("a.blk.0.attn_q.weight", "mm.a.fc.weight")}


@pytest.mark.parametrize(
    ("options", "most"),
    [({}, 1e-4), ({"change": swapped}, 1e-4), ({"change": with_sound}, 1e-4), ({"kind": Q8_0}, 0.05)],
    ids=["f32", "old names", "with sound", "q8_0"],
)
def test_a_named_file_gives_transformers_answer(checkpoint, text_file, write, options, most):
    tokens, logprobs = checkpoint[0].generate(checkpoint[0].inputs(TEXT, [IMAGE]), **LENGTH)
    result = answer(text_file, mmproj=write("any name.bin", **options))
    assert result.token_ids == tokens
    np.testing.assert_allclose(result.logprobs, logprobs, rtol=0, atol=most)


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (
            {"mmproj-F32.gguf": {}, "mmproj-F16.gguf": {"kind": F16}, "mmproj-Q8_0.gguf": {"kind": Q8_0}},
            "mmproj-F16.gguf",
        ),
        ({"mmproj-BF16.gguf": {"name": "Dog"}, "mmproj-F16.gguf": {"name": "tiny-gemma"}}, "mmproj-F16.gguf"),
        ({"mmproj-f16.gguf": {"name": "Tiny Gemma"}, "Fox_4B.mmproj-Q8_0.gguf": {}}, "Fox_4B.mmproj-Q8_0.gguf"),
        ({"mmproj-f16.gguf": {"vision.projection_dim": 96}, "MMPROJ-model-f32.GGUF": {}}, "MMPROJ-model-f32.GGUF"),
    ],
)
def test_the_first_image_finds_the_file_and_says_which(text_file, write, caplog, files, chosen):
    for name, options in files.items():
        write(name, **options)
    with caplog.at_level("INFO", "nspeed"):
        found = answer(text_file)
    assert f"Reading images with {text_file.with_name(chosen)}" in caplog.text
    assert found.logprobs == answer(text_file, mmproj=text_file.with_name(chosen)).logprobs


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({}, "There is no .mmproj..gguf in"),
        ({"mmproj-dog-4b-f16.gguf": {}}, "mmproj-dog-4b-f16.gguf fits it, but has another model's name"),
        ({"mmproj-f16.gguf": {"name": "Tiny Gemma Medical"}}, "has another model's name"),
        ({f"mmproj-{name}.gguf": {"name": "Tiny Gemma"} for name in "ab"}, "mmproj-a.gguf and mmproj-b.gguf fit it"),
        ({"mmproj.gguf": {"vision.projection_dim": 96}}, "width 96, and this one's is 64"),
        ({"mmproj.gguf": {"projector_type": "pixtral"}}, "type 'pixtral', and nspeed runs only gemma3"),
    ],
)
def test_without_one_clear_match_an_image_gets_the_reason_and_the_flag(text_file, write, files, reason):
    for name, options in files.items():
        write(name, **options)
    with pytest.raises(InputError, match=f"{reason}.*--mmproj"):
        answer(text_file)


def test_text_reads_no_mmproj_and_a_damaged_one_can_be_replaced(text_file, write, monkeypatch):
    text_file.with_name("mmproj.gguf").write_bytes(b"GGUF")
    with nspeed.load(text_file, threads=1) as model:
        with monkeypatch.context() as patched:
            patched.setattr(search, "find_mmproj", pytest.fail)
            before = model.generate("fox", logprobs=True, **LENGTH).logprobs
        with pytest.raises(InputError, match=r"mmproj.gguf: .*--mmproj"):
            model.generate(TEXT, images=IMAGE)
        write("mmproj.gguf")
        assert model.generate(TEXT, images=IMAGE, **LENGTH).token_ids == answer(text_file).token_ids
        assert model.generate("fox", logprobs=True, **LENGTH).logprobs == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"projector_type": "gemma4v"}, "gemma4v, which does not fit a gemma3 model"),
        ({"projector_type": "ultravox", "has_vision_encoder": False}, "has no vision tower"),
        ({"change": lambda tensors: tensors | {"v.extra.weight": np.ones(4, np.float32)}}, "tensor v.extra.weight"),
        ({"change": lambda tensors: {k: v for k, v in tensors.items() if "mm.in" not in k}}, "lacks the tensor mm.in"),
        ({"vision.attention.head_count": 5}, "cannot serve as this model's mmproj"),
        ({"vision.embedding_length": 7}, "cannot serve as this model's mmproj"),
    ],
)
def test_a_named_file_that_does_not_fit_is_refused_at_load(text_file, write, options, message):
    with pytest.raises(ModelFileError, match=message):
        nspeed.load(text_file, mmproj=write("mmproj.gguf", **options))


def test_mixed_up_files_are_told_apart(checkpoint, text_file, write, tmp_path):
    mmproj = write("mmproj.gguf")
    with pytest.raises(ModelFileError, match=r"is an mmproj file.*--mmproj"):
        nspeed.load(mmproj)
    with pytest.raises(ModelFileError, match="is not an mmproj file"):
        nspeed.load(text_file, mmproj=text_file)
    with pytest.raises(ModelFileError, match="There is no mmproj file"):
        nspeed.load(text_file, mmproj=tmp_path / "absent.gguf")
    with pytest.raises(OptionError, match="has a vision tower of its own"):
        nspeed.load(nspeed.convert_model(checkpoint[1].parent, tmp_path / "whole.gguf"), mmproj=mmproj)


def test_a_tower_inside_ollamas_file_is_refused_by_name_and_an_mmproj_serves(checkpoint, text_file, write, tmp_path):
    (folder := tmp_path / "checkpoint").mkdir()
    for file in checkpoint[1].parent.iterdir():
        if "processor" not in file.name:
            shutil.copy(file, folder)
    path = with_foreign_keys(tmp_path / "blob", folder, {"vision.block_count": 1}, ["v.patch_embedding.weight"])
    with pytest.raises(InputError, match=r"in Ollama's layout.*--mmproj"):
        answer(path)
    mmproj = write("tower.gguf")
    assert answer(path, mmproj=mmproj).token_ids == answer(text_file, mmproj=mmproj).token_ids


def test_a_decoder_without_two_way_attention_takes_no_mmproj(checkpoint, write, tmp_path):
    source = open_checkpoint(checkpoint[1].parent, text_only=True)
    graph = ir.from_json(source.metadata[ir.GRAPH_KEY])
    for node in graph.decoder.nodes:
        node.attrs.pop("spans", None)
    save_model(
        path := tmp_path / "old.gguf", replace(source, metadata=source.metadata | {ir.GRAPH_KEY: ir.to_json(graph)}), {}
    )
    with pytest.raises(InputError, match="convert or quantize it again"):
        nspeed.load(path, mmproj=write("mmproj.gguf"))


def test_a_text_file_of_ggml_blocks_takes_an_mmproj_also_on_two_ranks(checkpoint, text_file, write, tmp_path):
    path = nspeed.quantize_model(checkpoint[1].parent, tmp_path / "q8_0.gguf", precision="q8_0", threads=1)
    write("mmproj-f32.gguf")
    found = answer(path)
    assert np.abs(np.subtract(found.logprobs, answer(text_file).logprobs)).max() < 0.1
    IMAGE.save(image := tmp_path / "image.png")
    flags = ["-m", path, "--image", image, "-t", 1, "-p", TEXT, "-n", 4, "--min_new_tokens", 4, "--logprobs", "--json"]
    code, stdout, stderr = ns_on_ranks(2, "run", *flags)
    assert code == 0, stderr
    assert json.loads(stdout)["results"][0]["logprobs"] == found.logprobs


def test_ns_run_takes_the_flag(text_file, write, tmp_path):
    IMAGE.save(image := tmp_path / "image.png")
    flags = ["-m", text_file, "--mmproj", mmproj := write("tower.gguf"), "--image", image, "-t", 1]
    ran = ns_json("run", *flags, "-p", TEXT, "-n", 4, "--min_new_tokens", 4)
    assert ran["results"][0]["token_ids"] == answer(text_file, mmproj=mmproj).token_ids
