import numpy as np
import pytest

from nspeed import _native
from nspeed.formats.weights.weight_format import Plain, Tiled
from nspeed.quantize.weight_types import describe
from support import graphs
from support.kernels import ISAS, native_weight, random_weight, run_op

pytestmark = pytest.mark.parametrize("isa", ISAS)

F32 = Plain("f32")
INT4, INT8 = Tiled("int4", 4, 32, bias=8), Tiled("int8", 8, 128, bias=128)
TCQ4, TCQ5 = (describe(dtype, 0, False, "f16", "int8") for dtype in ("tcq4", "tcq5"))
WIDTH = 40
# One token, a few, and so many that an expert's tokens are cut into several runs.
CHUNKS = [1, 1, 2, 5, 1, 30, 560]
PLAIN_ROUTING = {"used": 3, "scoring": "softmax", "normalize": True, "groups": 1, "groups_used": 1, "group_top": 1}


class Layer:
    def __init__(self, count, inner, forms=(F32, F32, F32), *, joint=False, biased=False, **routing):
        rng = np.random.default_rng(0)
        self.routing = PLAIN_ROUTING | routing
        self.x = rng.normal(size=(sum(CHUNKS), WIDTH)).astype(np.float32)
        shapes = {"gate": (inner * (1 + joint), WIDTH), "up": (inner, WIDTH), "down": (WIDTH, inner)}
        router = rng.normal(0, 0.2, (count, WIDTH)).astype(np.float32)
        self.native, self.values = {"router": native_weight(F32, router.shape, router)}, {"router": router}
        for form, (role, (rows, columns)) in zip(forms, shapes.items(), strict=True):
            if not (joint and role == "up"):
                self.native[role], values = random_weight(form, count * rows, columns, rng)
                self.values[role] = values.reshape(count, rows, columns)
        if biased:
            self.values["bias"] = rng.normal(0, 0.2, count).astype(np.float32)

    def run(self, isa, **options):
        used, scoring, normalize, *groups = self.routing.values()
        routing = _native.Routing(
            used, scoring == "sigmoid", normalize, 1, *groups, list(self.values.get("bias", [])), [], []
        )
        router, *matrices = (self.native.get(role) for role in ("router", "gate", "up", "down"))

        def add(program, views, out):
            program.experts(views[0], None, router, routing, *matrices, _native.Activation.silu, None, out, False)

        return run_op(isa, add, [self.x], WIDTH, **options)

    def error(self, found):
        expected = graphs.experts(self.x.astype(np.float64), kind="silu", **self.values, **self.routing)
        return np.abs(found - expected).max() / np.abs(expected).max()


@pytest.mark.parametrize(
    "options",
    [
        {"normalize": False},
        {"used": 1},
        {"groups": 3, "groups_used": 2},
        {"scoring": "sigmoid", "biased": True, "groups": 4, "groups_used": 2, "group_top": 2},
    ],
    ids=lambda options: "-".join(options),
)
def test_tokens_go_to_the_experts_that_score_best(isa, options):
    layer = Layer(12, 16, **options)
    assert layer.error(layer.run(isa)) < 1e-5


@pytest.mark.parametrize(
    ("inner", "forms", "joint", "most"),
    [
        (64, (F32, F32, F32), False, 1e-5),
        (71, (F32, F32, F32), True, 1e-5),  # Most experts start inside a panel.
        (71, (INT4, INT4, INT4), False, 0.03),
        (71, (TCQ4, TCQ5, TCQ4), False, 0.03),
        (80, (INT4, INT8, Plain("f16")), False, 0.03),
    ],
)
def test_any_size_and_format_gives_the_same_bits_in_any_steps(isa, inner, forms, joint, most):
    layer = Layer(5, inner, forms, joint=joint)
    together = layer.run(isa)
    assert layer.error(together) < most
    np.testing.assert_array_equal(layer.run(isa, chunks=CHUNKS, threads=3), together)


def test_a_nan_stays_with_its_token(isa):
    layer = Layer(12, 16, groups=3, groups_used=2)
    clean = layer.run(isa)
    layer.x[[0, 20], 3] = np.nan
    clean[[0, 20]] = np.nan
    np.testing.assert_array_equal(layer.run(isa, chunks=CHUNKS), clean)


@pytest.mark.parametrize(("form", "most"), [(F32, 1e-6), (INT4, 0.02), (TCQ4, 0.02)])
@pytest.mark.parametrize(("outputs", "passed"), [(80, 0), (53, 6)])
def test_each_head_has_its_own_matrix(isa, form, most, outputs, passed):
    rng = np.random.default_rng(1)
    weight, values = random_weight(form, 3 * outputs, 20, rng)
    x = rng.normal(size=(110, 3 * (20 + passed))).astype(np.float32)
    expected = graphs.head_linear(x.astype(np.float64), values.reshape(3, outputs, 20))

    def add(program, views, out):
        program.head_linear(views[0], weight, 3, out, False)

    found = run_op(isa, add, [x], expected.shape[1])
    assert np.abs(found - expected).max() < most * np.abs(expected).max()
    np.testing.assert_array_equal(run_op(isa, add, [x], expected.shape[1], chunks=[1, 9, 100], threads=2), found)
