"""The tokenizer of a file that has only llama.cpp's vocabulary. A large one is rebuilt once, into the cache."""

import functools
from pathlib import Path

import numpy as np

from nspeed import __version__
from nspeed.errors import ModelFileError
from nspeed.formats.gguf import tokenizer_keys
from nspeed.formats.gguf.reader import GgufFile, part_path
from nspeed.formats.gguf.writer import write_gguf
from nspeed.formats.source import Metadata
from nspeed.model_cache import Entry, cached_file, entry_for
from nspeed.paths import model_name
from nspeed.utils.platform.filesystem import file_state

# A smaller vocabulary is rebuilt too quickly to be worth a file.
_LEAST_CACHED_TOKENS = 100_000
TOKENIZER_SUFFIX = "-tokenizer"


class FileTokenizer:
    """Make this before the file is opened, so that one which replaces it never gets the older one's tokenizer."""

    def __init__(self, path: Path) -> None:
        self._path = part_path(path, 0)
        try:
            self._state = repr((__version__, *file_state(self._path)))
        except OSError:
            self._state = ""

    @property
    def entry(self) -> Entry:
        return entry_for(*self._name_and_key())

    def _name_and_key(self) -> tuple[str, list[str]]:
        return model_name(self._path) + TOKENIZER_SUFFIX, [str(self._path.resolve()), "tokenizer"]

    def keys(self, metadata: Metadata) -> Metadata:
        @functools.cache
        def rebuilt() -> Metadata:
            from nspeed.convert.tokenizer.from_gguf import tokenizer_from_vocabulary

            return tokenizer_from_vocabulary(metadata)

        kinds = metadata.get(tokenizer_keys.TOKEN_TYPES)  # Unlike the tokens, they need no unpacking.
        if not self._state or not isinstance(kinds, np.ndarray) or kinds.size < _LEAST_CACHED_TOKENS:
            return rebuilt()
        name, key = self._name_and_key()
        try:
            with GgufFile(cached_file(name, key, self._state, lambda path: write_gguf(path, rebuilt(), []))) as file:
                return file.metadata
        except (ModelFileError, OSError):
            return rebuilt()  # The model runs without a cache too. A damaged vocabulary fails here again.
