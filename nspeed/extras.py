"""Libraries that only some features need."""

from importlib.util import find_spec

from nspeed.errors import MissingExtraError


def require(extra: str, *modules: str) -> None:
    """Call this before importing top-level `modules`, which the extra of this name installs."""
    if missing := [module for module in modules if find_spec(module) is None]:
        raise MissingExtraError(
            f"This needs {' and '.join(missing)}. Install the extra '{extra}': pip install 'nspeed[{extra}]', "
            f"or pip install '.[{extra}]' in a clone."
        )
