"""Finds the mmproj file that lies beside a model's file.

Fine-tunes of one model have projectors of the same shape, and a wrong one gives fluent nonsense. So a file must fit,
and must also have the model's name, on the disk or inside, or else no name at all.
"""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nspeed.convert.mmproj.towers import misfit
from nspeed.errors import InputError, ModelFileError
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.gguf.reader import PART_SUFFIX, GgufFile
from nspeed.formats.gguf.spec import BF16, F16, F32
from nspeed.formats.source import Metadata
from nspeed.utils.hub import snapshot_root

log = logging.getLogger("nspeed")

FLAG = "--mmproj FILE (mmproj= in Python)"

# Words that tell a file's kind or precision, and not its model.
_FILLER = re.compile(
    r"(?<![a-z0-9])(mmproj|model|gguf|hf|ud|i1|b?fp?(16|32)|[it]?q\d(_[a-z0-9]{1,3})*|mxfp4(_moe)?|int\d|g\d+)(?![a-z0-9])"
)
_MOST_SHOWN = 3


class _Names(NamedTuple):
    """Either may be empty."""

    on_disk: str
    inside: str


class _Candidate(NamedTuple):
    path: Path
    names: _Names
    cost: tuple[bool, int]  # The least is that of the smallest file of floats, or else of the largest quantized one.


def bare_name(text: str) -> str:
    """What a file's name says of its model, in a form to compare."""
    return re.sub(r"[\W_]", "", _FILLER.sub("", PART_SUFFIX.sub("", text).lower()))


def is_mmproj(name: str) -> bool:
    return bool(re.fullmatch(r".*mmproj.*\.gguf", name.lower()))


def _names(path: Path, metadata: Metadata) -> _Names:
    return _Names(bare_name(path.name), bare_name(get_str(metadata, "general.name", "")[:200]))


def _candidate(path: Path, text: Metadata) -> _Candidate | str:
    """Or why it is none."""
    try:
        with GgufFile(path) as file:
            if problem := misfit(file.metadata, text):
                return f"{path.name} {problem}."
            is_quantized = any(tensor.ggml_type not in (F32, F16, BF16) for tensor in file.tensors.values())
            cost = is_quantized, -file.nbytes if is_quantized else file.nbytes
            return _Candidate(path, _names(path, file.metadata), cost)
    except ModelFileError as error:
        return f"{path.name}: {error}"


def _best_named(candidates: list[_Candidate], own: _Names) -> list[_Candidate]:
    """A name on the disk counts most, since whoever renames a file means something by it."""
    known = set(own) - {""}
    return (
        [one for one in candidates if one.names.on_disk in known]
        or [one for one in candidates if one.names.inside in known]
        or [one for one in candidates if not any(one.names)]
    )


def find_mmproj(model: Path, text: Metadata) -> Path:
    """`text` has the keys of the model's file. The error says what was passed over, and why."""
    paths, repository = [], snapshot_root(model)
    with suppress(OSError):
        # On the hub, a large model lies in a folder of its own, and the projector does not.
        near = repository.rglob("*") if repository else model.parent.iterdir()
        paths = sorted(path for path in near if is_mmproj(path.name))
    found = [_candidate(path, text) for path in paths if path != model]
    fitting = [one for one in found if isinstance(one, _Candidate)]
    named = _best_named(fitting, _names(model, text))
    if repository and not named:  # Its publisher offers it for whatever the repository holds.
        named = [one for one in fitting if not one.names.on_disk]
    if len({one.names for one in named}) == 1:
        best = min(named, key=lambda one: one.cost)
        if any(best.names) or repository:
            log.info("Reading images with %s.", best.path)
        else:
            log.warning(
                "Reading images with %s, which does not say what model it is for. %s names another.", best.path, FLAG
            )
        return best.path
    if named:
        reasons = [f"{' and '.join(one.path.name for one in named[:_MOST_SHOWN])} fit it equally well."]
    else:
        reasons = [f"{one.path.name} fits it, but has another model's name." for one in fitting]
        reasons += [one for one in found if isinstance(one, str)]
    why = " ".join(reasons[:_MOST_SHOWN]) or f"There is no *mmproj*.gguf in {model.parent}."
    raise InputError(
        f"{model.name} has no vision tower, so images need its mmproj file, if the model has one. {why} "
        f"Name it with {FLAG}."
    )
