"""Write the texts that calibration.py and divergence.py score: WikiText, code, a manual, chats and other languages.

    python benchmarks/calibration_texts.py bf16.gguf texts --wiki wiki.test.raw --cpp /usr/include/c++/12 \\
        --cmake /usr/share/cmake-3.25 --fastchat FastChat --languages udhr/*.txt

The chats are MT-Bench's questions and reference answers, from a checkout of lm-sys/FastChat. The model's tokenizer
places the windows. Each passage is longer than its window, so the folder also serves models with other tokenizers.
"""

import argparse
import json
import sysconfig
from pathlib import Path
from typing import Any

from divergence import WINDOW, tokenizer_of

from nspeed.runtime.tokenizer.tokenizer import Tokenizer

WINDOWS = 8
PYTHON = ("argparse.py", "asyncio/base_events.py", "http/client.py", "statistics.py")
CPP = ("bits/stl_algo.h", "bits/hashtable.h", "bits/regex_compiler.tcc", "bits/fstream.tcc")
MANUALS = ("buildsystem", "presets", "compile-features", "developer", "file-api", "language", "packages", "toolchains")

Row = dict[str, Any]


def passages(path: Path, tokenizer: Tokenizer, count: int = 1, share: float = 1 / 3) -> list[Row]:
    """Consecutive windows from `share` of the way into a file, which by default is past any licence or index."""
    text = path.read_text(encoding="utf-8")
    start = text.rfind("\n", 0, int(len(text) * share)) + 1
    ids = tokenizer.encode(text[start:], False)
    return [{"text": tokenizer.decode(ids[at * WINDOW : (at + 4) * WINDOW])} for at in range(count)]


def spread(rows: list[Row]) -> list[Row]:
    return [rows[index * len(rows) // WINDOWS] for index in range(WINDOWS)]


def chats(fastchat: Path, tokenizer: Tokenizer) -> list[Row]:
    def rows(name: str) -> list[Row]:
        return list(map(json.loads, (fastchat / "fastchat/llm_judge/data/mt_bench" / name).read_bytes().splitlines()))

    questions = {row["question_id"]: row["turns"] for row in rows("question.jsonl")}
    found = []
    for row in rows("reference_answer/gpt-4.jsonl"):
        messages = []
        for question, answer in zip(questions[row["question_id"]], row["choices"][0]["turns"], strict=True):
            messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
        # Another tokenizer may need fewer tokens.
        if len(tokenizer.encode_chat(messages, False)) > 1.1 * WINDOW:
            found.append({"messages": messages})
    return spread(found)


def languages(paths: list[Path], tokenizer: Tokenizer) -> list[Row]:
    """The languages take turns. Each window starts further in, so that no two are translations of one passage."""
    return [passages(paths[at % len(paths)], tokenizer, share=at / (WINDOWS + 2))[0] for at in range(WINDOWS)]


def write(folder: Path, texts: dict[str, list[Row]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name, rows in texts.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file with a chat template")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--wiki", type=Path, required=True, help="wiki.test.raw")
    parser.add_argument("--cpp", type=Path, required=True, help="the headers of GCC's standard library")
    parser.add_argument("--cmake", type=Path, required=True, help="the folder that has CMake's Help")
    parser.add_argument("--fastchat", type=Path, required=True)
    parser.add_argument("--languages", type=Path, nargs="+", required=True, help="a text file for each")
    args = parser.parse_args()
    tokenizer = tokenizer_of(args.model)
    code = [Path(sysconfig.get_path("stdlib"), name) for name in PYTHON] + [args.cpp / name for name in CPP]
    manuals = [args.cmake / f"Help/manual/cmake-{name}.7.rst" for name in MANUALS]
    texts = {
        "wiki": passages(args.wiki, tokenizer, WINDOWS, share=0),
        "code": [row for path in code for row in passages(path, tokenizer)],
        "manual": [row for path in manuals for row in passages(path, tokenizer)],
        "chats": chats(args.fastchat, tokenizer),
        "languages": languages(args.languages, tokenizer),
    }
    write(args.folder, texts)


if __name__ == "__main__":
    main()
