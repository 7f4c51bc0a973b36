"""Loads a checkpoint's tokenizer, quietly and without running any of the checkpoint's code.

transformers' class for a model takes only the vocabulary from tokenizer.json and builds the other steps anew, which are
not always those that the model was trained with. So that file is loaded as it is, and a class builds a tokenizer only
from the other kinds of vocabulary.
"""

import filecmp
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import Any

from nspeed.convert.config import Config
from nspeed.convert.files import open_file, read_settings
from nspeed.errors import CheckpointError

SENTENCEPIECE_FILES = ("tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "sentencepiece.model", "spm.model")
CHATGLM_CODE = "tokenization_chatglm.py"  # Searched as text, to tell ChatGLM 2 from 3.
OWN_VOCABULARIES = ("ice_text.model", "qwen.tiktoken")
_PUBLISHED = ("tokenizer.json", "tokenizer.*.json")  # `fast_tokenizer_files` may name one for each transformers.
_WHOLE_VOCABULARIES = (*SENTENCEPIECE_FILES, "tekken.json", "tiktoken.model")
_LISTED_VOCABULARIES = (("vocab.json", "merges.txt"), ("vocab.txt",))
# Globs, relative to a checkpoint's folder.
VOCABULARIES = (*_PUBLISHED, *_WHOLE_VOCABULARIES, *chain(*_LISTED_VOCABULARIES), *OWN_VOCABULARIES, CHATGLM_CODE)
TOKENIZER_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
TEMPLATES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
PROCESSORS = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
# Every file that affects the checkpoint's tokenizer, chats and generation.
TOKENIZER_PATTERNS = ("generation_config.json", *TOKENIZER_SETTINGS, *TEMPLATES, *PROCESSORS, *VOCABULARIES)
# The classes that took their BOS rule from tokenizer_config.json when most models were published.
_CONFIGURED_BOS = ("LlamaTokenizer", "CodeLlamaTokenizer", "GemmaTokenizer", "CohereTokenizer")
_COPY_WITH_JSON = "Use a copy of the model that has a tokenizer.json."


def _has_all(folder: Path, names: tuple[str, ...]) -> bool:
    return all((folder / name).is_file() for name in names)


def has_vocabulary(folder: Path) -> bool:
    single = (path for pattern in (*_PUBLISHED, *_WHOLE_VOCABULARIES) for path in folder.glob(pattern))
    return any(map(Path.is_file, single)) or any(_has_all(folder, names) for names in _LISTED_VOCABULARIES)


def is_tiktoken(path: Path) -> bool:
    """A SentencePiece model starts with the tag of its first piece, which is a line feed."""
    with open_file(path) as file:
        return file.read(1) != b"\n"


def load_tokenizer(folder: Path, config: Config) -> Any:
    """The folder's tokenizer as transformers wraps one, with a `backend_tokenizer` that neither truncates nor pads.

    `config` is the model's, which picks the tokenizer's class if tokenizer_config.json does not.
    """
    # Given no vocabulary, transformers builds an empty tokenizer and says nothing.
    if not has_vocabulary(folder):
        raise CheckpointError(
            f"{folder} has no tokenizer: it needs tokenizer.json, a SentencePiece or tiktoken model, tekken.json, or "
            "vocab.json with merges.txt (qwen.tiktoken for Qwen 1, ice_text.model for ChatGLM 1). "
            "Copy the tokenizer's files there from the model that it was trained from."
        )
    settings = read_settings(folder / "tokenizer_config.json")
    options = {"trust_remote_code": False, "local_files_only": True}
    with _quiet_transformers(), _explained(folder, settings):
        if (path := _published_file(folder, settings)).is_file():
            _check_download(path)
            tokenizer = _load_published(folder, settings, config, options)
        else:
            with _without_tiktoken_cache():
                tokenizer = _load_with_class(folder, config, options | _choose_vocabulary(folder, settings))
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise CheckpointError(
            f"The tokenizer in {folder} is a {type(tokenizer).__name__}, which has no tokenizer.json form. "
            + _COPY_WITH_JSON
        )
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
        raise CheckpointError(
            f"The tokenizer in {folder} has no vocabulary: its files do not suit a {type(tokenizer).__name__}. "
            "Copy all of the tokenizer's files there from the model that it was trained from."
        )
    if config.text("model_type", "").startswith("gemma4") and not tokenizer.num_special_tokens_to_add():
        # Its chat models leave BOS to their template, and without one they write and score plain text as noise.
        tokenizer.add_bos_token = tokenizer.bos_token is not None
    # These are left over from training.
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    if getattr(tokenizer.backend_tokenizer.model, "dropout", None):
        tokenizer.backend_tokenizer.model.dropout = None
    return tokenizer


def _published_file(folder: Path, settings: dict[str, Any]) -> Path:
    from transformers.tokenization_utils_base import get_fast_tokenizer_file

    return folder / get_fast_tokenizer_file(settings.get("fast_tokenizer_files", []))


def _check_download(path: Path) -> None:
    """transformers would blame the vocabulary for an LFS pointer or a web page."""
    with open_file(path):
        pass


def _choose_vocabulary(folder: Path, settings: dict[str, Any]) -> dict[str, str]:
    """The option that names the vocabulary. Left to itself, transformers takes whichever the system lists first."""
    for names in _LISTED_VOCABULARIES:
        if _has_all(folder, names):
            for name in names:
                _check_download(folder / name)
            return {"vocab_file": str(folder / names[0])}
    found = [folder / name for name in _WHOLE_VOCABULARIES if (folder / name).is_file()]
    for path in found:
        _check_download(path)
        if not filecmp.cmp(found[0], path, shallow=False):
            raise CheckpointError(
                f"{folder} has two vocabularies, {found[0].name} and {path.name}. Remove the one that is stale."
            )
        # A tiktoken file does not hold the pattern that splits text, and transformers would take Llama 3's.
        if "auto_map" in settings and path.suffix == ".model" and is_tiktoken(path):
            raise _needs_remote_code(folder)
    return {"vocab_file": str(found[0])} if found else {}


def _load_with_class(folder: Path, config: Config, options: dict[str, Any]) -> Any:
    from transformers import CONFIG_MAPPING, AutoTokenizer, PreTrainedConfig

    # transformers would check the architecture's settings too, and turn down some that nspeed converts.
    model_type = config.text("model_type", "")
    bare: Any = CONFIG_MAPPING[model_type]() if model_type in CONFIG_MAPPING else PreTrainedConfig()
    bare.tokenizer_class = config.values.get("tokenizer_class")
    # mistral-common's tokenizers have no tokenizer.json form.
    return AutoTokenizer.from_pretrained(folder, config=bare, mistral_format=False, **options)


def _load_published(folder: Path, settings: dict[str, Any], config: Config, options: dict[str, Any]) -> Any:
    """tokenizer.json, with the tokens that the other files add and the roles that they or the model's class name."""
    from transformers import PreTrainedTokenizerFast

    try:
        by_class = _load_with_class(folder, config, options)
    except Exception:
        if "auto_map" in settings:
            raise
        by_class = None  # The class was made for another kind of vocabulary.
    if type(by_class) is PreTrainedTokenizerFast:
        tokenizer = by_class
    else:
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder, **options)
        if by_class is not None:
            _take_default_roles(tokenizer, by_class.special_tokens_map)
    _follow_configured_bos_eos(tokenizer, str(settings.get("tokenizer_class")).removesuffix("Fast"), settings)
    return tokenizer


def _take_default_roles(tokenizer: Any, roles: dict[str, str]) -> None:
    """GPT-2's files, among others, leave it to the class to say which token is EOS."""
    for role in tokenizer.SPECIAL_TOKENS_ATTRIBUTES:
        text = roles.get(role)
        if not text or role in tokenizer.special_tokens_map or tokenizer.backend_tokenizer.token_to_id(text) is None:
            continue
        if text in tokenizer.added_tokens_encoder:
            setattr(tokenizer, role, text)  # Adding it again would reset how it is matched.
        else:
            tokenizer.add_special_tokens({role: text})


def _follow_configured_bos_eos(tokenizer: Any, class_name: str, settings: dict[str, Any]) -> None:
    """The two cases in which tokenizer_config.json, not tokenizer.json, says which tokens go around a text."""
    if class_name == "GPTNeoXTokenizer" and settings.keys() & {"add_bos_token", "add_eos_token"}:
        # OLMo's tokenizer.json ends every text with EOS, as for training, and its config turns that off.
        tokenizer.add_bos_token = bool(settings.get("add_bos_token"))
        tokenizer.add_eos_token = bool(settings.get("add_eos_token"))
    elif class_name in _CONFIGURED_BOS and settings.get("add_bos_token") and not tokenizer.num_special_tokens_to_add():
        tokenizer.add_bos_token = True  # DeepSeek's tokenizer.json has no rule at all.


def _needs_remote_code(folder: Path) -> CheckpointError:
    way_on = _COPY_WITH_JSON
    if (folder / "tokenizer.json").is_file():
        way_on = "If that code adds nothing to tokenizer.json, remove auto_map from tokenizer_config.json."
    return CheckpointError(
        f"The tokenizer in {folder} needs the checkpoint's own code, which nspeed never runs. {way_on}"
    )


@contextmanager
def _explained(folder: Path, settings: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # What transformers and its back ends raise for bad files has no common type.
        for pattern in (*_PUBLISHED, "tekken.json", "vocab.json", "special_tokens_map.json", "added_tokens.json"):
            for path in folder.glob(pattern):
                read_settings(path)  # This names the broken file, which transformers does not.
        if "auto_map" in settings:
            raise _needs_remote_code(folder) from None
        reason = " ".join(str(error).split())[:300]
        raise CheckpointError(
            f"Cannot load the tokenizer in {folder}: {reason!r}. Download or copy its files again."
        ) from None


@contextmanager
def _without_tiktoken_cache() -> Iterator[None]:
    """tiktoken keeps a copy of each file under its path, and would answer with that after the file has changed."""
    name = "TIKTOKEN_CACHE_DIR"
    before, os.environ[name] = os.environ.get(name), ""
    try:
        yield
    finally:
        os.environ.pop(name, None)
        if before is not None:
            os.environ[name] = before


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
