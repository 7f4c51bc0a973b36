"""Image-to-text checkpoints as their publishers spell them, and their verification."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

import nspeed
from nspeed import ir
from nspeed.convert import build_graph, open_checkpoint
from nspeed.convert.binding import bind
from nspeed.convert.config import Config
from nspeed.convert.families import tensor_map_for
from nspeed.convert.verification.verify import verify
from nspeed.errors import CheckpointError
from nspeed.formats.source import ModelSource
from support.conversion import convert, edit_config, edited_tensors, rename_tensors
from support.models import vision
from support.models.empty_checkpoints import empty_checkpoint
from support.models.vision import picture


def answer(folder, prompt="fox"):
    with nspeed.load(convert(folder), threads=1) as model:
        result = model.generate(prompt, images=picture(1), max_new_tokens=3, logprobs=True)
    return result.prompt_token_ids, result.logprobs


def edit_processor(folder, **changes):
    saved = json.loads((folder / "processor_config.json").read_text())
    saved["image_processor"] |= changes
    (folder / "processor_config.json").write_text(json.dumps(saved))


@pytest.mark.parametrize(("name", "outtype"), [("llava", "f32"), ("idefics3", "f16"), ("git", "f32")])
def test_verify_checks_the_tower(tmp_path, name, outtype):
    getattr(vision, name)(tmp_path)
    path = convert(tmp_path, outtype)
    assert (verification := verify(path, tmp_path)).ok, verification.lines()
    with edited_tensors(tmp_path) as tensors:
        next(tensor for name, tensor in tensors.items() if name.endswith("0.mlp.fc1.weight")).neg_()
    assert [line.partition(":")[0] for line in verify(path, tmp_path).lines() if "MISMATCH" in line] == ["Image logits"]


def test_older_and_newer_spellings_give_the_same_model(tmp_path):
    vision.llava(tmp_path)
    expected = answer(tmp_path)
    settings = json.loads((tmp_path / "processor_config.json").read_text())["image_processor"]
    del settings["image_processor_type"]
    older = settings | {"size": 26, "crop_size": 24, "feature_extractor_type": "CLIPFeatureExtractor"}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(older))
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": vision.TEMPLATE}))
    for name in ("processor_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    rename_tensors(tmp_path, (r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model."))
    assert answer(tmp_path) == expected
    newer = (
        (r"\.vision_model", ""),
        (r"^language_model\.model", "language_model"),
        ("^", "model."),
        (".*lm_head", "lm_head"),
    )
    rename_tensors(tmp_path, *newer)
    assert answer(tmp_path) == expected


def test_a_missing_processor_is_not_guessed(tmp_path):
    vision.llava(tmp_path)
    (tmp_path / "processor_config.json").unlink()
    with pytest.raises(nspeed.CheckpointError, match=r"no preprocessor_config\.json.* Copy that file"):
        answer(tmp_path)


def test_git_takes_berts_tokenizer(tmp_path):
    vision.git(tmp_path, pad_token_id=0, bos_token_id=2, eos_token_id=3)
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "fox", "##es", *(f"w{number}" for number in range(327))]
    backend = Tokenizer(models.WordPiece({word: number for number, word in enumerate(words)}, unk_token="[UNK]"))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.BertPreTokenizer(), decoders.WordPiece()
    backend.post_processor = processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep")}
    PreTrainedTokenizerFast(tokenizer_object=backend, **special).save_pretrained(tmp_path)
    with nspeed.load(convert(tmp_path), threads=1) as model:
        for text, ids in (("", [2]), ("foxes", [2, 4, 5])):
            result = model.generate(text, images=picture(1), max_new_tokens=4, min_new_tokens=4)
            assert result.prompt_token_ids == ids
            assert text + result.text == backend.decode([*ids[1:], *result.token_ids])


@pytest.mark.parametrize(
    ("edit", "changes", "words"),
    [
        (edit_processor, {"crop_size": {"height": 30, "width": 30}}, "24 x 24 pixels"),
        (edit_processor, {"image_processor_type": "PixtralImageProcessor"}, "image_processor_type"),
        (edit_processor, {"image_std": [1, 0, 1]}, "image_std"),
        (edit_config, {"vision_feature_layer": 9}, "4 states"),
        (edit_config, {"vision_config": {"model_type": "pixtral"}}, "the towers clip_vision_model"),
        (edit_config, {"text_config": {"model_type": "t5"}}, "plain decoder"),
    ],
)
def test_what_would_compute_something_else_is_refused(tmp_path, edit, changes, words):
    vision.llava(tmp_path)
    edit(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=words):
        open_checkpoint(tmp_path)


def test_maira2s_config_gives_a_valid_graph(shared_data):
    config = Config(json.loads((shared_data / "configs" / "reduced" / "maira2.json").read_text()), "maira2")
    tensor_map = tensor_map_for(config)
    graph = build_graph(ModelSource(tensor_map.metadata, bind(tensor_map, empty_checkpoint(tensor_map))))
    assert graph.entries.keys() == {"image", ir.DECODER}
    assert sum(node.op == "attention" for node in graph.entries["image"].nodes) == 12
    processor = Config({"image_processor": {"size": 518, "crop_size": 518}}, "its processor")
    assert tensor_map.media(processor)["image"]["size"] == 518
