"""The errors that a user can cause. Each message names the cause and, where there is one, the way out."""


class Error(Exception):
    """The base of every error that nspeed raises on purpose."""


class OptionError(Error, ValueError):
    """An option is unknown, out of range or at odds with another. Commands exit with 2."""


class InputError(Error, ValueError):
    """A prompt, a token id or an input file cannot be used."""


class CheckpointError(Error):
    """A Hugging Face checkpoint is missing, damaged or not supported."""


class ModelFileError(Error):
    """A model file is missing, damaged or not supported, or cannot be written."""


class OutOfMemoryError(Error, MemoryError):
    """A model, a context or a batch does not fit into memory. A loaded model stays usable."""


class MissingExtraError(Error, ImportError):
    """A feature needs a library that is not installed."""


def hub_transport_error() -> type[Exception]:
    """The base error of the hub's HTTP client, which is httpx or httpx2 by version."""
    from huggingface_hub import errors

    return errors.HTTPError  # type: ignore[attr-defined]
