"""For a model type that we lack: the families whose tensors and settings are most like the checkpoint's."""

import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from difflib import SequenceMatcher

from nspeed.convert.config import Config
from nspeed.convert.families import family_names, model_types, tensor_map_for
from nspeed.convert.readers.tensor_names import plays_no_part, unwrapped
from nspeed.convert.tensor_map import AnyOf, Computed, Join, Source, Stack, TensorMap
from nspeed.errors import CheckpointError, Error, OptionError

log = logging.getLogger("nspeed")

_SHOWN = 3
_LEAST_TENSORS, _LEAST_SETTINGS = 0.5, 0.3  # Below these shares, two models have only what all transformers have.
_INDEX = re.compile(r"(?<=\.)\d+(?=\.)")
_QUANTIZED_PART = re.compile(r"\.(weight[._].*|qweight|qzeros|scales|g_idx|(input|activation)_\w*scale)$")
# Settings that say nothing of the arithmetic.
_INCIDENTAL = re.compile(r"^_|token_id|drop|dtype|version|^(architectures|auto_map|initializer_range|use_cache)$")


def as_family(config: Config, like: str | None) -> Config:
    """The config with the model type that --like names."""
    if like is None:
        return config
    check_family(like)
    return replace(config, values={**config.values, "model_type": like})


def check_family(like: object) -> None:
    if like not in model_types():
        raise OptionError(f"like must be a supported model type, not {like!r:.60}. `ns-convert --list` shows them.")


def require_family(config: Config, tensor_names: Callable[[], Collection[str]]) -> None:
    """Refuse a model type that we lack. Its tensors' names are asked for only then, and need not be known."""
    model_type = config.text("model_type")
    if model_type in model_types():
        return
    names: Collection[str] = ()
    with suppress(CheckpointError):
        names = tensor_names()
    # The outer settings of a multimodal model are too few to tell families apart.
    text = config.section("text_config") if isinstance(config.values.get("text_config"), dict) else None
    if nearest := _nearest(config, names) if names or not text else []:
        advice = f"The nearest by its {'tensors and ' if names else ''}config: {_offer(nearest, 'it')}"
    elif text and (nearest := _nearest(text, ())):
        advice = f"The nearest to its text model: {_offer(nearest, 'that model, if it is saved alone,')}"
    else:
        advice = "No family that nspeed has is near it, so --like will not help."
    raise CheckpointError(
        f"Models of type {model_type!r} are not supported. {advice} `ns-convert --list` shows the types that are."
    )


@dataclass(frozen=True)
class _Match:
    family: str
    tensors: float | None  # The share of either's kinds of tensors that both have.
    takes_config: bool
    settings: float  # The share of the config's settings that the family reads, less a little for each that it misses.
    spelling: float

    def is_near(self) -> bool:
        return self.settings >= _LEAST_SETTINGS if self.tensors is None else self.tensors >= _LEAST_TENSORS

    def rank(self) -> tuple[float, ...]:
        return self.tensors or 0, self.takes_config, self.settings, self.spelling

    def __str__(self) -> str:
        if self.tensors is None:
            return self.family
        return f"{self.family} ({'the same tensors' if self.tensors == 1 else f'{self.tensors:.0%} of the tensors'})"


def _nearest(config: Config, names: Collection[str]) -> list[_Match]:
    with _silence():
        matches = [match for family in family_names() if (match := _match(config, family, names))]
    return sorted(filter(_Match.is_near, matches), key=_Match.rank, reverse=True)[:_SHOWN]


def _offer(nearest: list[_Match], what: str) -> str:
    return (
        f"{', '.join(map(str, nearest))}. `ns-convert MODEL --like {nearest[0].family}` tries {what} as that family, "
        "and writes the file only if it matches transformers."
    )


@dataclass(frozen=True)
class _WatchedConfig(Config):
    """Notes the keys that a mapping asks for, also through its copies."""

    asked: set[str] = field(default_factory=set)

    def has(self, key: str) -> bool:
        self.asked.add(key)
        return super().has(key)


def _match(config: Config, family: str, names: Collection[str]) -> _Match | None:
    """A family that refuses the config is judged by its own defaults."""
    given = {key: value for key, value in config.values.items() if key != "quantization_config"}
    for values in (given, {}):
        watched = _WatchedConfig({**values, "model_type": family}, config.origin)
        try:
            tensor_map = tensor_map_for(watched)
        except Error:
            continue
        stated = {key for key in given if config.has(key) and not _INCIDENTAL.search(key)}
        settings = (len(stated & watched.asked) - len(watched.asked - stated) / 10) / max(len(stated), 1)
        spelling = SequenceMatcher(None, family, config.text("model_type", "")).ratio()
        return _Match(family, _shared_tensors(tensor_map, names) if names else None, bool(values), settings, spelling)
    return None


def _shared_tensors(tensor_map: TensorMap, names: Collection[str]) -> float:
    prefixes = sorted((tensor_map.base_prefix, *tensor_map.other_prefixes), key=len, reverse=True)

    def kind(name: str) -> str:
        name = name.removeprefix(next(filter(name.startswith, prefixes), ""))
        return _INDEX.sub("#", _QUANTIZED_PART.sub(".weight", name))

    stored = {_INDEX.sub("0", name) for name in names}
    found = {
        kind(name)
        for name in map(unwrapped, stored)
        if not (plays_no_part(name) or name.endswith(tensor_map.buffers) or name.startswith(tensor_map.left_out))
    }

    def kinds(declared: object) -> set[str]:
        match declared:
            case Source():
                return {kind(declared.name)}
            case AnyOf():
                return max(map(kinds, declared.options), key=lambda option: len(option & found))
            case Stack():
                return kinds(declared.parts[0])
            case Join() | Computed():
                return {one for part in declared.parts for one in kinds(part)}
        return set()

    expected = {one for declared in tensor_map.tensors.values() for one in kinds(declared)}
    expected |= found.intersection(map(kind, (*tensor_map.head_names, *tensor_map.embedding_copies)))
    return len(found & expected) / len(found | expected)


@contextmanager
def _silence() -> Iterator[None]:
    """What a mapping has to say is about a family that the model is not."""

    def drop(record: logging.LogRecord) -> bool:
        return False

    log.addFilter(drop)
    try:
        yield
    finally:
        log.removeFilter(drop)
