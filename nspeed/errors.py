"""The errors that a user can cause. Each message names the cause and, where there is one, the way out."""


class Error(Exception):
    """The base of every error that nspeed raises on purpose."""


class OptionError(Error, ValueError):
    """An option is unknown, out of range or at odds with another. Commands exit with 2."""


class InputError(Error, ValueError):
    """A prompt, a token id or an input file cannot be used."""


class TooLongError(InputError):
    """A text has more tokens than an embedder or a reranker takes."""


class CheckpointError(Error):
    """A Hugging Face checkpoint is missing, damaged or not supported."""


class ModelFileError(Error):
    """A model file is missing, damaged or not supported, or cannot be written."""


class WriteError(ModelFileError):
    """The system refused to take a file: the disk is full, say."""


class OutOfMemoryError(Error, MemoryError):
    """A model, a context or a batch does not fit into memory. A loaded model stays usable."""


class ClosedError(Error):
    """The server has been stopped."""


class MissingExtraError(Error, ImportError):
    """A feature needs a library that is not installed."""
