import runpy
from pathlib import Path

import pytest
import torch
from transformers import AutoTokenizer

from support.models.checkpoints import reference_model, tiny_checkpoint

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return tiny_checkpoint(tmp_path_factory.mktemp("examples"))


@pytest.fixture
def run_example(checkpoint, monkeypatch, capsys):
    def run(name):
        monkeypatch.setattr("sys.argv", [name, str(checkpoint)])
        variables = runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out, variables

    return run


def test_the_chat_prints_transformers_replies(run_example, checkpoint):
    printed, variables = run_example("stream_chat.py")
    *asked, reply = variables["messages"]
    tokenizer = AutoTokenizer.from_pretrained(checkpoint)
    ids = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    new = reference_model(checkpoint).generate(torch.tensor([ids]), max_new_tokens=48)[0, len(ids) :]
    assert (len(asked), reply["content"]) == (3, tokenizer.decode(new, skip_special_tokens=True))
    assert printed.endswith(f"{reply['content']}\n")


def test_even_a_random_model_gives_each_review_a_label(run_example):
    printed, variables = run_example("classify_batch.py")
    labels, reviews = zip(*(line.split(": ", 1) for line in printed.splitlines()), strict=True)
    assert list(reviews) == variables["reviews"]
    assert set(labels) <= {"positive", "negative"}


def test_the_neural_speed_program_continues_its_prompt(run_example):
    printed, _ = run_example("from_neural_speed.py")
    assert printed.startswith("The lighthouse keeper")
    assert len(printed) > 48
