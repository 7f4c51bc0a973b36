"""What the exporter and the ONNX engine agree on: the files, the graph's inputs and outputs, and its metadata."""

import base64
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_int
from nspeed.formats.source import Metadata, MetadataValue

MODEL_FILE = "model.onnx"
PRODUCER = "nspeed"
VERSION = 1

TOKENS, MASK, KEPT_ROWS, FINAL_LENGTH = "input_ids", "attention_mask", "logits_to_keep", "final_length"
LOGITS, HIDDEN = "logits", "hidden_states"
PAST, PRESENT = "past_key_values.", "present."

METADATA_KEY = "nspeed"
VERSION_KEY, CONTEXT_KEY, KNOWN_TOKENS_KEY = "export.version", "export.context_length", "export.known_tokens"
EMBEDDING_KEY = "export.embedding_size"

MOST_CHARACTERS, MOST_VALUES = 1 << 27, 1 << 23  # Of the metadata.

_KEPT_PREFIXES = ("tokenizer.", "nspeed.tokenizer.", "general.sampling.", keys.EOS_IDS, keys.GENERATION_CONFIG)
_IN_TOKENIZER_JSON = (keys.MERGES, keys.SCORES, keys.TOKEN_TYPES, keys.CHARACTER_MAP)


def is_ours(model_file: Path) -> bool:
    """An ONNX file begins with its version, and then has its producer's name as protobuf's field 2."""
    try:
        if not model_file.is_file():
            return False
        with model_file.open("rb") as file:
            return bytes([0x12, len(PRODUCER)]) + PRODUCER.encode() in file.read(32)
    except OSError:
        return False


def metadata_to_json(metadata: Metadata, **own: int) -> str:
    """The keys that generation reads."""

    def plain(value: MetadataValue) -> object:
        if isinstance(value, np.ndarray) and value.dtype == np.uint8:
            return {"base64": base64.b64encode(value.tobytes()).decode()}
        if isinstance(value, np.ndarray | np.generic):
            return value.tolist()
        return value if isinstance(value, str | int | float) else list(value)

    names = [key for key in metadata if key.startswith(_KEPT_PREFIXES) and key not in _IN_TOKENIZER_JSON]
    return json.dumps({key: plain(metadata[key]) for key in names} | own | {VERSION_KEY: VERSION})


def metadata_from_json(text: str) -> Metadata:
    """Raises ValueError if the text is damaged."""

    def value(plain: Any) -> Any:
        if isinstance(plain, dict):
            return np.frombuffer(base64.b64decode(plain["base64"]), np.uint8)
        if not isinstance(plain, list) or (plain and all(isinstance(item, str) for item in plain)):
            return plain
        if not all(isinstance(item, int | float) for item in plain):
            raise ValueError("a list holds neither texts nor numbers")
        return np.array(plain or np.zeros(0, np.int64))

    if len(text) > MOST_CHARACTERS or sum(map(text.count, ",[{")) > MOST_VALUES:
        raise ValueError("it is too large")
    try:
        return {key: value(plain) for key, plain in json.loads(text).items()}
    except (AttributeError, KeyError, TypeError, RecursionError) as error:
        raise ValueError(error) from None


def size(metadata: Metadata, key: str) -> int:
    if not 0 < (found := get_int(metadata, key)) < 2**31:
        raise ModelFileError(f"The export's setting {key} is damaged. Export the model again.")
    return found


def find_export(model: object, provider: object) -> Path | None:
    """The ONNX file that `model` names, itself or by its folder. A checkpoint's folder counts only with a provider."""
    if not isinstance(model, str | os.PathLike) or "\0" in str(model) or model == "":
        return None
    path = Path(model)
    if path.suffix == ".onnx" and is_ours(path):
        return path
    if is_ours(path / MODEL_FILE) and (provider is not None or not (path / "config.json").exists()):
        return path / MODEL_FILE
    return None
