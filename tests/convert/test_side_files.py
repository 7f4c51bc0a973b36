"""The files beside the weights, when another config or an adapter's files are laid over them."""

import json

import pytest
import transformers

from nspeed.convert import open_checkpoint
from nspeed.convert.config import Config
from nspeed.convert.files import read_settings
from nspeed.convert.side_files import side_files
from nspeed.convert.tokenizer.chat_templates import processor_templates, tokenizer_templates
from support.models.checkpoints import tiny_checkpoint


def folder_of(path, files):
    path.mkdir()
    for name, content in files.items():
        (path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return path


def laid_over(tmp_path, base, adapter):
    return side_files(folder_of(tmp_path / "base", base), Config({}, "config"), folder_of(tmp_path / "tuned", adapter))


def test_every_template_is_kept_with_another_config(tmp_path):
    folder, templates = tiny_checkpoint(tmp_path / "base"), {"default": "{{ messages }}", "tool_use": "{{ tools }}"}
    transformers.AutoTokenizer.from_pretrained(folder, chat_template=templates).save_pretrained(folder)
    config = tmp_path / "config.json"
    config.write_text(json.dumps(read_settings(folder / "config.json") | {"max_position_embeddings": 64}))
    metadata = open_checkpoint(folder, config_file=config).metadata
    assert [metadata[f"tokenizer.chat_template{name}"] for name in ("", ".tool_use")] == list(templates.values())


@pytest.mark.parametrize("place", ["chat_template.json", "processor_config.json"])
@pytest.mark.parametrize(("saved", "expected"), [("text", "images"), ("trained", "trained")])
def test_a_processors_template_yields_only_to_a_new_one(tmp_path, place, saved, expected):
    base = {"tokenizer_config.json": {"chat_template": "text"}, place: {"chat_template": "images"}}
    with laid_over(tmp_path, base, {"chat_template.jinja": saved}) as folder:
        assert (tokenizer_templates(folder) | processor_templates(folder))["default"] == expected


def test_no_file_of_the_base_outranks_the_adapters(tmp_path):
    base = {
        "tokenizer.json": {},
        "special_tokens_map.json": {"bos_token": "<s>", "eos_token": "</s>"},
        "processor_config.json": {"image_processor": {"size": 8}, "patch_size": 4},
    }
    with laid_over(tmp_path, base, {"tokenizer.model": "x", "preprocessor_config.json": {"size": 16}}) as folder:
        assert not (folder / "tokenizer.json").exists()
        assert read_settings(folder / "processor_config.json") == {"patch_size": 4}
    roles = folder_of(tmp_path / "roles", {"tokenizer_config.json": {"eos_token": "<end>"}})
    with side_files(tmp_path / "base", Config({}, "config"), roles) as folder:
        assert read_settings(folder / "special_tokens_map.json") == {"bos_token": "<s>"}
