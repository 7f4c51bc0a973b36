"""ns-inspect."""

import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import click

from nspeed import ir
from nspeed.api.load import model_path
from nspeed.cli.common import Command, json_option, print_json, print_table, progress_bar
from nspeed.cli.model_argument import model_argument, one_model
from nspeed.errors import ModelFileError
from nspeed.tools.inspect import Report, RetrievalReport, graph_lines, inspect_model
from nspeed.utils.files import size_text

_VALUE_WIDTH = 80


@click.command("inspect", cls=Command, examples=["ns-inspect model.gguf"])
@model_argument()
@click.option("--graph", "show_graph", is_flag=True, help="Also show the graph's nodes.")
@json_option
def command(model: str | None, model_flag: str | None, show_graph: bool, as_json: bool) -> None:
    """Show what a model file holds.

    MODEL is any GGUF file. Any other model is first fetched, or made in the cache.
    """
    if (model := one_model(model, model_flag)) is None:
        raise click.UsageError("Name the MODEL to show.")
    with progress_bar("Preparing the model") as progress:
        path = model_path(model, progress=progress)
    report = inspect_model(path)
    graph = report.graph if show_graph else None
    if show_graph and graph is None:
        raise ModelFileError(f"{path} has no graph, so leave out --graph. {report.problem}")
    if as_json:
        document = {**asdict(replace(report, graph=None)), "has_graph": report.graph is not None}
        del document["graph"]
        print_json(document | {"graph": json.loads(ir.to_json(graph))} if graph else document)
        return

    for label, value in _summary(report):
        print(f"{label + ':':<17}{_visible(value)}")
    print()
    rows = [(key, _visible(_value_text(value))) for key, value in report.metadata.items()]
    print_table(("Key", "Value"), rows, text_columns=2)
    if report.tensors:
        print()
        print_table(("Tensor", "Shape", "Format", "Size"), _tensor_rows(report), text_columns=3)
    if graph:
        print()
        print("\n".join(map(_visible, graph_lines(graph))))


def _summary(report: Report) -> list[tuple[str, str]]:
    def number(value: float | None, pattern: str) -> str:
        return "unknown" if value is None else format(value, pattern)

    return [
        ("File", report.path),
        ("Name", report.name or "unknown"),
        ("Architecture", report.architecture or "unknown"),
        *(_retrieval_rows(report.retrieval) if report.retrieval else []),
        ("Parameters", f"{report.parameters:,}"),
        ("Size", size_text(report.file_bytes)),
        ("Bits per weight", number(report.bits_per_weight, ".2f")),
        *([("Method", report.quality.method), ("Quality", str(report.quality))] if report.quality else []),
        ("Context", number(report.context_length, ",")),
        ("Tokenizer", report.tokenizer or "none"),
        ("Vocabulary", number(report.vocab_size, ",")),
        ("Chat template", "yes" if report.has_chat_template else "no"),
        ("EOS ids", ", ".join(map(str, report.eos_token_ids)) or "none"),
        ("Graph", "yes" if report.graph else "no"),
        *([("Problem", report.problem)] if report.problem else []),
    ]


def _retrieval_rows(report: RetrievalReport) -> list[tuple[str, str]]:
    kind = "reranker"
    if report.dimensions:
        kind = f"embedder, {report.dimensions:,} dimensions, {'' if report.normalized else 'not '}normalised"
    prompts = [name + " (default)" * (name == report.default_prompt) for name in report.prompts]
    return [("Kind", kind), ("Pooling", ", ".join(report.pooling)), ("Prompts", ", ".join(prompts) or "none")]


def _tensor_rows(report: Report) -> Iterator[tuple[str, ...]]:
    for tensor in report.tensors:
        form = f"{tensor.format}, input {tensor.transform}" if tensor.transform else tensor.format
        yield _visible(tensor.name), " x ".join(map(str, tensor.shape)), form, size_text(tensor.bytes)


def _value_text(value: Any) -> str:
    length, start = (value["length"], value["first"]) if isinstance(value, dict) else (None, value)
    text = json.dumps(start, ensure_ascii=False)
    if length is None and len(text) <= _VALUE_WIDTH:
        return text
    unit = "characters" if isinstance(start, str) else "items"
    return f"{text[:-1][: _VALUE_WIDTH - 24]} ... ({length or len(start):,} {unit})"


def _visible(text: str) -> str:
    """Spell out control characters, so that text from the file cannot act on the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)
