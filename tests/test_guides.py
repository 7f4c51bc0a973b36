"""The guides' examples, word for word, on tiny models. A folder wins over the hub id of the same name."""

import csv
import json
import re
from contextlib import ExitStack, redirect_stdout
from io import StringIO
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
from transformers import AutoTokenizer

import nspeed
from support.commands import ns_ok, start_ns
from support.models.checkpoints import TRAINING_TEXT, reference_model, tiny_checkpoint
from support.models.encoders import edit_json, reference_scores, reference_vectors, save_encoder, save_reranker
from support.readme import README, examples

GUIDES = README.parent / "docs" / "guides"
CHAT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.fixture(autouse=True)
def fresh_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")


def follow(guide):
    """What each example printed, and the variables that the Python ones left."""
    printed, variables, address = [], {"__name__": "__main__"}, None
    with ExitStack() as servers:
        for program, *args in examples((GUIDES / f"{guide}.md").read_text(encoding="utf-8")):
            if program == "python":
                assert address or "http" not in args[-1], "Only the guide's own server may be called."
                with redirect_stdout(StringIO()) as output:
                    exec(args[-1].replace("127.0.0.1:8000", address or ""), variables)
                printed.append(output.getvalue())
            elif program == "ns-serve":
                server = servers.enter_context(start_ns("serve", *args, "--port", 0, text=True))
                servers.callback(server.terminate)
                announced = next((line for line in server.stderr if line.startswith(("Serving", "Error"))), "")
                assert announced.startswith("Serving"), announced
                address = re.search(r"127\.0\.0\.1:\d+", announced)[0]
            else:
                assert program == "nspeed" or program.startswith("ns-")
                printed.append(ns_ok(*program.split("-")[1:], *args).stdout)
    return printed, variables


def start_of_answer(name, question):
    with nspeed.load(name, threads=1) as model:
        text = model.generate([{"role": "user", "content": question}], max_new_tokens=8).text
    start = text.strip("\ufffd \n")  # The limit may cut a character in two.
    assert start
    return start


def test_each_guide_has_a_test():
    assert {f"test_{page.stem.replace('-', '_')}" for page in GUIDES.glob("*.md")} <= globals().keys()


def test_chat_and_serve():
    folder = tiny_checkpoint(CHAT_MODEL, eos_token_id=None)
    edit_json(folder / "generation_config.json", top_k=1)  # The guide's request samples, with no seed.
    (reply, listed, served), _ = follow("chat-and-serve")
    assert start_of_answer(f"{CHAT_MODEL}:int4", "Why is the sky blue?") in reply
    assert "SmolLM2-360M-Instruct:int4" in listed
    assert start_of_answer(f"{CHAT_MODEL}:int4", "What is the capital of France?") in served
    assert Path("prompts").is_dir()


def test_fine_tune():
    base = tiny_checkpoint(CHAT_MODEL, eos_token_id=None, hidden_size=256, intermediate_size=256, num_hidden_layers=1)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, target_modules=["v_proj", "down_proj"], init_lora_weights=False, lora_alpha=32)
    tuned = peft.get_peft_model(reference_model(CHAT_MODEL), config).eval()
    tuned.save_pretrained("my-adapter")
    chat = [{"role": "user", "content": "Tell me a story."}, {"role": "assistant", "content": TRAINING_TEXT}]
    Path("train.jsonl").write_text(f"{json.dumps({'messages': chat})}\n" * 8)
    Path("test.jsonl").write_text(f"{json.dumps({'instruction': 'Go on.', 'output': TRAINING_TEXT})}\n" * 8)

    (_, reply, measured, _), _ = follow("fine-tune")

    assert start_of_answer("small.gguf", "Hello") in reply
    assert "KL" in measured and "small.gguf" in measured
    ids = AutoTokenizer.from_pretrained(base).encode(TRAINING_TEXT)
    with torch.no_grad():
        merged, plain = (model(torch.tensor([ids])).logits[0].numpy() for model in (tuned, reference_model(base)))
    for name in ("small.gguf", "for-llama-cpp.gguf"):
        with nspeed.load(name, threads=1) as model:
            logits = model.logits(ids)
        assert np.linalg.norm(logits - merged) < np.linalg.norm(logits - plain) / 2
        assert Path(name).stat().st_size < (base / "model.safetensors").stat().st_size / 3
    assert "Q4_K" in {tensor.tensor_type.name for tensor in gguf.GGUFReader("for-llama-cpp.gguf").tensors}


def test_spreadsheet():
    tiny_checkpoint(CHAT_MODEL)
    mails = [["Broken", 'It came broken, and "late".\nI want a refund.'], ["Thanks", "=1+1"]]
    with Path("mail.csv").open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file).writerows([["Subject", "Body"], *mails])

    follow("spreadsheet")

    with Path("results.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["row", "Subject", "Body", "text", "finish_reason", "error"]
    assert [row[:3] for row in rows] == [["1", *mails[0]], ["2", "Thanks", "'=1+1"]]
    assert all(text in ("positive", "negative") and not error for *_, text, _, error in rows)
    assert Path(".results.csv.nspeed").exists()


def test_search():
    embedder, reranker = save_encoder(EMBEDDER), save_reranker(RERANKER)
    passages = ["The quick fox jumps.", "A small model lived in a folder."]
    Path("passages.csv").write_text("\n".join(["text", *passages]))

    (best, *_), variables = follow("search")

    documents, query = variables["documents"], variables["query"]
    *vectors, asked = reference_vectors(embedder, [*documents, query])
    candidates = [documents[index] for index in (np.array(vectors) @ asked).argsort()[-2:]]
    assert best == f"{candidates[reference_scores(reranker, candidates, query).argmax()]}\n"
    assert (np.sum(np.load("vectors.npy") * reference_vectors(embedder, passages), axis=1) > 0.99).all()


def test_app():
    folder = tiny_checkpoint(CHAT_MODEL, max_position_embeddings=2048)
    # A random model would never close the arguments.
    quote, brace = map(AutoTokenizer.from_pretrained(folder).encode, '"}')
    edit_json(folder / "generation_config.json", sequence_bias=[[quote, 100.0], [brace, 50.0]])
    (_, streamed), variables = follow("app")
    assert any(message["role"] == "tool" and message["content"].startswith("Rain in") for message in variables["chat"])
    with nspeed.load("model.gguf", threads=1) as model:
        assert streamed == model.generate(variables["chat"], max_new_tokens=50).text != ""
