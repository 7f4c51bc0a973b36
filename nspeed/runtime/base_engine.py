"""Goes once its importers have moved."""

from nspeed.runtime.engine import RAN_OUT, BaseEngine  # noqa: F401
from nspeed.runtime.runner import MAX_STEP_TOKENS, SequenceInput  # noqa: F401
