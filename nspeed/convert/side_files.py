"""The files beside the weights, for the tokenizer, chats, generation and media, gathered in one folder.

transformers reads a tokenizer from a folder, together with the config.json in it. So a config from --config-file, or
the files that were saved with an adapter, are laid over the checkpoint's in a copy.
"""

import json
import logging
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from nspeed.convert.config import CONFIG_NAME, Config
from nspeed.convert.files import read_bytes, read_settings
from nspeed.convert.tokenizer.chat_templates import DEFAULT, processor_templates, tokenizer_templates
from nspeed.convert.tokenizer.hf_tokenizer import (
    OWN_VOCABULARIES,
    PROCESSORS,
    TEMPLATES,
    TOKENIZER_PATTERNS,
    TOKENIZER_SETTINGS,
    VOCABULARIES,
    has_vocabulary,
)
from nspeed.errors import CheckpointError

log = logging.getLogger("nspeed")

_TOKENIZER_CONFIG, _ROLES = "tokenizer_config.json", "special_tokens_map.json"
_PROCESSOR_CONFIG, _PREPROCESSOR_CONFIG = "processor_config.json", "preprocessor_config.json"
PROCESSOR_FILES = (*PROCESSORS, "chat_template.json")


@contextmanager
def side_files(folder: Path, config: Config, adapter: Path | None = None) -> Iterator[Path]:
    """A folder with the files to use. An error about one of them names the file that it was copied from."""
    trained = _found(adapter) if adapter and not adapter.samefile(folder) else {}
    if not trained and _is_utf8_copy(folder / CONFIG_NAME, config):
        yield folder
        return
    origins, edited = _found(folder), {CONFIG_NAME: dict(config.values)}
    if adapter and trained:
        log.info("These files that were saved with the adapter are used: %s.", ", ".join(sorted(trained)))
        origins, changes = _overlay(folder, origins, adapter, trained)
        edited |= changes
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch)
        for name, path in origins.items():
            (copy / name).parent.mkdir(exist_ok=True)
            (copy / name).write_bytes(read_bytes(path))
        for name, settings in edited.items():
            (copy / name).write_bytes(json.dumps(settings).encode())
        try:
            yield copy
        except CheckpointError as error:
            message = str(error).replace(str(copy / CONFIG_NAME), config.origin)
            for name, path in origins.items():
                message = message.replace(str(copy / name), str(path))
            holder = adapter if adapter and _has_vocabulary(adapter) else folder
            raise CheckpointError(message.replace(scratch, str(holder))) from None


def _found(folder: Path) -> dict[str, Path]:
    paths = (path for pattern in TOKENIZER_PATTERNS for path in folder.glob(pattern))
    return {path.relative_to(folder).as_posix(): path for path in paths if path.exists()}


def _is_utf8_copy(path: Path, config: Config) -> bool:
    """Whether the file is this config in plain UTF-8. transformers does not read every encoding that we do."""
    try:
        return bool(json.loads(path.read_text(encoding="utf-8")) == config.values)
    except (OSError, ValueError):
        return False


def _has_vocabulary(folder: Path) -> bool:
    return has_vocabulary(folder) or any((folder / name).is_file() for name in OWN_VOCABULARIES)


def _without(files: dict[str, Path], patterns: tuple[str, ...]) -> dict[str, Path]:
    return {name: path for name, path in files.items() if not any(fnmatchcase(name, one) for one in patterns)}


def _overlay(
    base: Path, inherited: dict[str, Path], adapter: Path, trained: dict[str, Path]
) -> tuple[dict[str, Path], dict[str, dict[str, Any]]]:
    """The files to copy, and the settings to write over some. No file of the base's may outrank the adapter's."""
    is_whole = _has_vocabulary(adapter) and _TOKENIZER_CONFIG in trained
    if _has_vocabulary(adapter):
        inherited = _without(inherited, (*VOCABULARIES, *(TOKENIZER_SETTINGS if is_whole else ())))
    files = inherited | _without(trained, TEMPLATES)
    edited = {name: read_settings(files[name]) for name in (_ROLES, _PROCESSOR_CONFIG) if name in files}

    own, stated = read_settings(adapter / _TOKENIZER_CONFIG), read_settings(base / _TOKENIZER_CONFIG)
    settings = edited[_TOKENIZER_CONFIG] = dict(own) if is_whole else stated | own
    if _ROLES in edited and _ROLES not in trained:
        edited[_ROLES] = {role: token for role, token in edited[_ROLES].items() if role not in own}
    processor = edited.get(_PROCESSOR_CONFIG, {})
    if _PREPROCESSOR_CONFIG in trained and _PROCESSOR_CONFIG not in trained:
        for part in ("image_processor", "feature_extractor"):
            processor.pop(part, None)

    templates = tokenizer_templates(adapter) | processor_templates(adapter)
    # A tokenizer is saved with a copy of its template, which must not displace the processor's template for images.
    if not templates or templates == tokenizer_templates(base):
        settings["chat_template"] = stated.get("chat_template")
        return files, edited
    if not is_whole or DEFAULT not in templates:
        templates = tokenizer_templates(base) | processor_templates(base) | templates
    settings["chat_template"] = [{"name": name, "template": text} for name, text in templates.items()]
    processor.pop("chat_template", None)
    return _without(files, TEMPLATES), edited
