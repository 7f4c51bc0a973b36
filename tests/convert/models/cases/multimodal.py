"""The families with further decoders, given text alone. test_mllama.py and test_phi4_multimodal.py give them more."""

from support.models import multimodal
from support.models.family_cases import Case
from support.models.oracles import CausalOracle


def case(model_type, make, publish=None):
    made = {}

    def write(folder):
        made[folder] = make(folder)

    return Case(model_type, write=write, oracle=lambda folder: CausalOracle(made.pop(folder)), publish=publish)


def _phi4(folder):
    return multimodal.phi4(folder).modes[None]


CASES = [
    case("mllama", lambda folder: multimodal.mllama(folder).model),
    case("phi4_multimodal", _phi4),
    case("phi4mm", _phi4, multimodal.as_microsoft_publishes),
]
