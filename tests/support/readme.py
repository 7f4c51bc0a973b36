"""A page's examples, as commands. As a program it runs the README's here, with the nspeed on PATH:

python -I tests/support/readme.py [OLD NEW]    # NEW replaces OLD in each, such as one model's size with another's
"""

import re
import shlex
import subprocess
import sys
from itertools import groupby
from pathlib import Path

README = Path(__file__).parents[2] / "README.md"


def examples(text):
    """Each command of the code blocks, in order. Whoever runs them has installed nspeed, and may be pytest."""
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```$", text, re.MULTILINE | re.DOTALL):
        assert language in ("python", "sh"), f"A block of {language!r} cannot be run."
        if language == "python":
            yield ["python", "-c", code]
            continue
        for line in code.replace("\\\n", "").splitlines():
            for _, words in groupby(shlex.split(line, comments=True), key=lambda word: word == "&&"):
                if (command := list(words))[0] not in ("&&", "pip", "pytest"):
                    yield command


def main(old="", new=""):
    for command in examples(README.read_text(encoding="utf-8").replace(old, new)):
        print("$", shlex.join(command), flush=True)
        output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
        print(output, end="", flush=True)
        assert output.strip(), "It printed nothing."


if __name__ == "__main__":
    main(*sys.argv[1:])
