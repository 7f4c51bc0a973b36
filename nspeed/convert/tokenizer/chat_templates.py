"""Finds a checkpoint's chat templates in the places where transformers keeps them, and names GGUF's keys for them."""

import json
import re
from pathlib import Path
from typing import TypeAlias

from nspeed.convert.files import read_bytes, read_settings
from nspeed.errors import CheckpointError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.source import MetadataValue

DEFAULT = "default"
Templates: TypeAlias = dict[str, str]  # By name. A chat uses DEFAULT, or "tool_use" if it has tools.


def tokenizer_templates(folder: Path) -> Templates:
    """Template files replace the templates in tokenizer_config.json, unless that would leave no default one."""
    files = _in_files(folder)
    return files if DEFAULT in files else _in_settings(folder / "tokenizer_config.json") | files


def processor_templates(folder: Path) -> Templates:
    """A processor prefers the older JSON files to the template files, which it shares with the tokenizer."""
    older = _in_settings(folder / "processor_config.json") or _in_settings(folder / "chat_template.json")
    return _in_files(folder) | older


def _in_files(folder: Path) -> Templates:
    paths = {DEFAULT: folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    return {name: text for name, path in paths.items() if path.is_file() and (text := _read_text(path))}


def _read_text(path: Path) -> str:
    try:
        return read_bytes(path).decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError:
        raise CheckpointError(f"{path} is not UTF-8 text. Save it as UTF-8, or download it again.") from None


def _in_settings(path: Path) -> Templates:
    stated = read_settings(path).get("chat_template") or {}
    if isinstance(stated, list) and all(isinstance(entry, dict) for entry in stated):
        stated = {str(entry.get("name")): entry.get("template") for entry in stated}
    named = stated if isinstance(stated, dict) else {DEFAULT: stated}
    if not all(isinstance(template, str) for template in named.values()):
        raise CheckpointError(f"The chat template in {path} is not text. Correct it there.")
    return named


def response_keys(folder: Path) -> dict[str, MetadataValue]:
    declared = read_settings(folder / "tokenizer_config.json").get("response_template")
    return {keys.RESPONSE_TEMPLATE: json.dumps(declared, ensure_ascii=False)} if isinstance(declared, dict) else {}


def template_keys(templates: Templates) -> dict[str, MetadataValue]:
    metadata: dict[str, MetadataValue] = {keys.CHAT_TEMPLATE: templates[DEFAULT]} if DEFAULT in templates else {}
    if others := {re.sub(r"[^A-Za-z0-9]", "_", name): text for name, text in templates.items() if name != DEFAULT}:
        metadata |= {f"{keys.CHAT_TEMPLATE}.{name}": text for name, text in others.items()}
        metadata["tokenizer.chat_templates"] = sorted(others)
    return metadata
