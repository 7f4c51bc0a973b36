"""A reader can follow a prompt from `generate` to the core through the few files that docs/architecture.md lists."""

import sys
from pathlib import Path

import nspeed
from nspeed import _native

PACKAGE = Path(nspeed.__file__).parent


def files_before_the_first_step(function):
    files, stepped = {}, []

    def watch(frame, event, argument):
        path = Path(frame.f_code.co_filename)
        if event == "call" and not stepped and path.is_relative_to(PACKAGE):
            files[path.relative_to(PACKAGE).as_posix()] = None

    def run(*arguments):
        stepped.append(True)
        return native_run(*arguments)

    native_run, _native.Program.run = _native.Program.run, run
    sys.setprofile(watch)
    try:
        function()
    finally:
        sys.setprofile(None)
        _native.Program.run = native_run
    assert stepped
    return list(files)


def test_a_text_prompt_passes_at_most_ten_files(f32_file):
    with nspeed.load(f32_file, threads=1) as model:

        def generate():
            model.generate("the quick brown fox", max_new_tokens=2)

        for _ in range(2):  # These also grow the KV cache, for which they check the free memory.
            generate()
        files = files_before_the_first_step(generate)
    assert {"runtime/model.py", "runtime/generate.py", "runtime/scheduler.py", "runtime/engine.py"} <= set(files)
    assert len(files) <= 10, files
