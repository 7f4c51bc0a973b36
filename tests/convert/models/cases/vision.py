"""The image-to-text families, given text alone. test_images_against_oracles.py gives them images."""

from support.models import vision
from support.models.family_cases import Case
from support.models.oracles import CausalOracle


def case(model_type, make, *arguments):
    made = {}

    def write(folder):
        made[folder] = make(folder, *arguments)

    return Case(model_type, write=write, oracle=lambda folder: CausalOracle(made.pop(folder).model))


CASES = [
    case("llava", vision.llava),
    case("idefics3", vision.idefics3),
    case("smolvlm", vision.idefics3, "smolvlm"),
    case("git", vision.git),
    case("maira2", vision.maira2),
]
