"""Tells from a checkpoint's settings which tool quantized it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.quantized import auto_round, awq, bnb, compressed, gptq
from nspeed.convert.quantized.fp8 import is_block_fp8
from nspeed.convert.quantized.packed import Tensors
from nspeed.convert.readers.files import read_json
from nspeed.convert.readers.shards import SETTINGS_FILES

_READERS = {
    "gptq": gptq.reader,
    "awq": awq.reader,
    "auto-round": auto_round.reader,
    "compressed-tensors": compressed.reader,
    "bitsandbytes": bnb.reader,
}
_OLD_NAMES = {"intel/auto-round": "auto-round", "auto_round": "auto-round"}


@dataclass(frozen=True)
class Method:
    name: str
    unpack: Callable[[Tensors], None]  # Puts a weight in the place of each quantized layer's tensors.


def quantization_method(config: Config, folder: Path | None = None) -> Method | None:
    """None for floats, which include fp8 in blocks. A variant that cannot be read is refused."""
    if is_block_fp8(config):
        return None
    settings = config.section("quantization_config") if config.values.get("quantization_config") else None
    paths = [folder / name for name in SETTINGS_FILES if folder and (folder / name).exists()]
    if paths:
        beside, method = read_json(paths[0]), SETTINGS_FILES[paths[0].name]
        settings = (settings or Config({}, str(paths[0]))).with_defaults(**{"quant_method": method, **beside})
    if settings is None:
        return None
    name = settings.text("quant_method", "bitsandbytes" if settings.has("load_in_4bit") else None).lower()
    name = _OLD_NAMES.get(name, name)
    if name not in _READERS:
        settings.refuse("quant_method", f"nspeed reads only {', '.join(_READERS)} and fp8")
    return Method(name, _READERS[name](settings))
