"""Libraries that only some features need."""

import re
from importlib.util import find_spec

from nspeed.errors import MissingExtraError
from nspeed.utils.platform.shell import quoted


def require(extra: str, *modules: str) -> None:
    """Call this before importing top-level `modules`, which the extra of this name installs."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(f"This needs {' and '.join(missing)}. {how_to_install(extra)}")


def how_to_install(extra: str) -> str:
    """nspeed is in no index, so pip is given a path, or the libraries themselves, which also spares a new build."""
    in_clone = f"pip install {quoted(f'.[{extra}]')} in a clone"
    libraries = " ".join(map(quoted, _libraries(extra)))
    commands = f"{in_clone}, or anywhere: pip install {libraries}" if libraries else f"{in_clone}."
    return f"To add the extra nspeed[{extra}], run {commands}"


def _libraries(extra: str) -> list[str]:
    from importlib import metadata

    try:
        declared = metadata.requires("nspeed") or []
    except metadata.PackageNotFoundError:  # A frozen app may leave the metadata out.
        return []
    pattern = re.compile(rf"""(.+?) *; *extra *== *["']{re.escape(extra)}["']""")
    return [match[1] for line in declared if (match := pattern.fullmatch(line))]
