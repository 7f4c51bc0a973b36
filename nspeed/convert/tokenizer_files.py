"""Loads a checkpoint's tokenizer as transformers would, quietly and without running any of the checkpoint's code."""

import logging
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from nspeed.convert.files import open_file, read_settings
from nspeed.errors import CheckpointError

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model")
CHATGLM_CODE = "tokenization_chatglm.py"  # Searched as text, to tell ChatGLM 2 from 3.
OWN_VOCABULARIES = ("ice_text.model", "qwen.tiktoken")
# Globs, relative to a checkpoint's folder, for every file that has a say in its tokenizer, chats and generation.
TOKENIZER_PATTERNS = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.*.json",  # For particular versions of transformers, as `fast_tokenizer_files` lists them.
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "tokenizer.model",
    "tokenizer.model.*",
    "spiece.model",
    "sentencepiece*.model",
    "spm.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "merges.txt",
    "vocab.txt",
    *OWN_VOCABULARIES,
    CHATGLM_CODE,
)
_VOCABULARIES = (("tokenizer.json",), ("vocab.json", "merges.txt"), *((name,) for name in SENTENCEPIECE_FILES))


def has_vocabulary(folder: Path) -> bool:
    return any(all((folder / name).is_file() for name in names) for names in _VOCABULARIES)


def holds_tokenizer(folder: Path) -> bool:
    """Whether a whole tokenizer was saved here, as it often is beside an adapter."""
    has_file = has_vocabulary(folder) or any((folder / name).is_file() for name in OWN_VOCABULARIES)
    return has_file and (folder / "tokenizer_config.json").is_file()


def _check_downloads(folder: Path) -> None:
    """transformers would blame the vocabulary for an LFS pointer or a web page, or take one as the chat template."""
    # With a tokenizer.json, the other vocabularies are not needed.
    names: Iterable[str] = _VOCABULARIES[0] if (folder / "tokenizer.json").is_file() else chain(*_VOCABULARIES)
    for path in filter(Path.is_file, (folder / name for name in (*names, "chat_template.jinja"))):
        with open_file(path):
            pass


def load_tokenizer(folder: Path) -> Any:
    """transformers' tokenizer for the folder, with a `backend_tokenizer` that neither truncates nor pads."""
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not has_vocabulary(folder):
        raise CheckpointError(
            f"{folder} has no tokenizer: it needs tokenizer.json, tokenizer.model, or vocab.json with merges.txt "
            "(qwen.tiktoken for Qwen 1, ice_text.model for ChatGLM 1). "
            "Copy the tokenizer's files there from the model that it was trained from."
        )
    _check_downloads(folder)
    settings = read_settings(folder / "tokenizer_config.json")
    try:
        with _quiet_transformers():
            from huggingface_hub.errors import StrictDataclassError
            from transformers import AutoTokenizer, PreTrainedConfig

            options = {"trust_remote_code": False, "local_files_only": True}
            try:
                tokenizer: Any = AutoTokenizer.from_pretrained(folder, **options)
            except StrictDataclassError:
                # A publisher's config may hold values that transformers' class for the model turns down.
                config = PreTrainedConfig.from_pretrained(folder, local_files_only=True)
                tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **options)
    except Exception as error:  # What transformers and its back ends raise for bad files has no common type.
        for name in ("tokenizer.json", "vocab.json", "special_tokens_map.json", "added_tokens.json"):
            read_settings(folder / name)  # This names the broken file, which transformers does not.
        if "auto_map" in settings:
            raise CheckpointError(
                f"The tokenizer in {folder} needs the checkpoint's own code, which nspeed never runs. "
                "Use a copy of the model that has a tokenizer.json."
            ) from None
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"Cannot load the tokenizer in {folder}: {reason!r}. Download or copy its files again."
        ) from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(
            f"The tokenizer in {folder} is a {type(tokenizer).__name__}, which has no tokenizer.json form. "
            "Use a copy of the model that has a tokenizer.json."
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise CheckpointError(
            f"The tokenizer in {folder} has no vocabulary: its files do not suit a {type(tokenizer).__name__}. "
            "Copy all of the tokenizer's files there from the model that it was trained from."
        )
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


@contextmanager
def _quiet_transformers() -> Iterator[None]:
    """Its warnings, such as that torch is missing, are about running models in transformers."""
    logger = logging.getLogger("transformers")

    def drop(record: logging.LogRecord) -> bool:
        return False

    # The import sets the logger's level and warns in one go, so only a filter can come between.
    logger.addFilter(drop)
    try:
        import transformers  # noqa: F401
    finally:
        logger.removeFilter(drop)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        yield
    finally:
        logger.setLevel(level)
