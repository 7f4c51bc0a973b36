from nspeed.tools.bench.run import Sweep

__all__ = ["Sweep"]
