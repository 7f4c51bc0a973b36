import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")

# Workers run side by side, where the idle threads of torch and BLAS would spin on each other's cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

# A run that was started in the background ignores SIGINT, and would hand that down to the commands under test.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared_data():
    """Public evaluation data, which is kept beside the checkout because its licences differ from ours."""
    folder = Path(__file__).resolve().parents[2] / "shared" / "data"
    if not folder.is_dir():
        reason = f"the evaluation data is not in {folder}"
        if os.environ.get("NSPEED_REQUIRE_DATA"):
            pytest.fail(reason)
        pytest.skip(reason)
    return folder


@pytest.fixture(autouse=True)
def private_model_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path_factory.getbasetemp() / "model-cache"))


@pytest.fixture(autouse=True)
def untimed_steps(monkeypatch):
    """Speculation then keeps to the costs that it first expects, so a test has the same steps on every run."""
    monkeypatch.setattr("nspeed.runtime.step_costs.StepCosts.clock", staticmethod(lambda: 0.0))
