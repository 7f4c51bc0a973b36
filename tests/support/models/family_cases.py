"""The cases that tests/convert/models runs. Each module in tests/convert/models/cases lists some as `CASES`."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from support.models.checkpoints import tiny_checkpoint
from support.models.oracles import CausalOracle

# Ids that every test tokenizer has, and none of its special ones. They fill more than one page of the cache.
TOKENS = np.random.default_rng(0).integers(8, 256, 48).tolist()


@dataclass(frozen=True)
class Case:
    """A family, or a variant of it.

    `write(folder)` saves a checkpoint with its tokenizer; by default transformers makes a random one from `config`.
    `oracle(folder)` gives an object like those in oracles.py; by default transformers loads the checkpoint.
    `publish(folder)` runs after that, and respells the checkpoint in a way that the oracle need not be able to read.
    """

    model_type: str
    variant: str = ""
    config: dict = field(default_factory=dict)
    write: Callable | None = None
    oracle: Callable = CausalOracle.load
    publish: Callable | None = None

    @property
    def name(self):
        return f"{self.model_type}-{self.variant}" if self.variant else self.model_type

    def prepare(self, folder):
        """Leave the checkpoint in `folder`, and return its oracle."""
        if self.write:
            self.write(folder)
        else:
            tiny_checkpoint(folder, self.model_type, **self.config)
        oracle = self.oracle(folder)
        if self.publish:
            self.publish(folder)
        return oracle


def all_cases():
    paths = sorted((Path(__file__).parents[2] / "convert" / "models" / "cases").glob("*.py"))
    return [case for path in paths for case in importlib.import_module(f"convert.models.cases.{path.stem}").CASES]
