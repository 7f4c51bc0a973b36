"""Runs a script, or `-m` a module, with the given file as nspeed._native. Other processes get the installed one."""

import importlib.util
import runpy
import sys
from pathlib import Path

NAME = "nspeed._native"

spec = importlib.util.spec_from_file_location(NAME, sys.argv[1])
native = sys.modules[NAME] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(native)
sys.path[0] = str(Path(__file__).resolve().parents[1])  # The tests' helpers are imported from there.
if sys.argv[2] == "-m":
    sys.argv = sys.argv[3:]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
else:
    sys.argv = sys.argv[2:]
    runpy.run_path(sys.argv[0], run_name="__main__")
