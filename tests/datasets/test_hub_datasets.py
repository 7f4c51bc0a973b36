"""The real hub client and its cache, over a mock transport that opens no connection."""

import hashlib
import importlib
import io
import re

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import constants, errors
from huggingface_hub.utils._http import default_client_factory

import nspeed
from nspeed.datasets import Corpus, Dataset
from support.checkpoints import TRAINING_TEXT, tiny_checkpoint
from support.commands import ns_json

httpx = importlib.import_module(errors.HTTPError.__module__)  # httpx or httpx2, by the client's version.

CONVERTED = "refs/convert/parquet"
REPOS = {
    ("owner/wiki", CONVERTED): {
        "raw/test/0001.parquet": ["third"],
        "raw/test/0000.parquet": ["first", "second"],
        "raw/partial-train/0000.parquet": [TRAINING_TEXT],
        "clean/validation/0000.parquet": ["clean"],
    },
    ("owner/private", "main"): {"data/train-00000-of-00001.parquet": ["own"], "loader.py": []},
    ("owner/scripted", "main"): {"loader.py": []},
}
URL = re.compile(r"(/api)?/datasets/(owner/\w+)/(?:revision|resolve)/(refs/convert/parquet|\w+)/?(.*)")


class MockHub:
    def __init__(self):
        self.fetched = set()
        self.online = True

    def answer(self, request):
        if not self.online:
            raise httpx.ConnectError("no network")
        is_listing, repo, branch, name = URL.fullmatch(request.url.path).groups()
        if (repo, branch) not in REPOS:
            code = "RevisionNotFound" if repo in dict(list(REPOS)) else "RepoNotFound"
            return httpx.Response(404, headers={"X-Error-Code": code})
        files = REPOS[repo, branch]
        if is_listing:
            return httpx.Response(200, json={"id": repo, "siblings": [{"rfilename": name} for name in files]})
        self.fetched.add(name)
        file = io.BytesIO()
        pq.write_table(pa.table({"text": files[name]}), file)
        headers = {"X-Repo-Commit": "a" * 40, "ETag": hashlib.sha256(file.getvalue()).hexdigest()}
        return httpx.Response(200, headers=headers, content=file.getvalue())


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    mock = MockHub()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub-cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=httpx.MockTransport(mock.answer)))
    yield mock
    huggingface_hub.set_client_factory(default_client_factory)


def read(name, length=None, **options):
    with Corpus(Dataset(name, **options), ("test", "validation")) as corpus:
        return corpus.text(length)


def test_a_split_is_its_files_in_order():
    assert read("owner/wiki", config="raw") == "first\n\nsecond\n\nthird"
    assert read("owner/wiki", config="clean") == "clean"


def test_only_the_files_that_are_needed_are_fetched(hub):
    assert read("owner/wiki", 5, config="raw") == "first"
    assert hub.fetched == {"raw/test/0000.parquet"}


def test_a_data_set_without_a_converted_copy_gives_its_own_parquet_files(hub):
    assert read("owner/private") == "own"
    assert "loader.py" not in hub.fetched


def test_the_cache_serves_when_the_hub_cannot(hub):
    text = read("owner/wiki", config="raw")
    hub.online = False
    assert read("owner/wiki", config="raw") == text
    with pytest.raises(nspeed.InputError, match="cannot be reached"):
        read("owner/private")


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("owner/wiki", {}, "--dataset_config: clean, raw"),
        ("owner/wiki", {"config": "raw", "split": "dev"}, "--split: test, train"),
        ("owner/scripted", {}, "no Parquet files"),
        ("owner/absent", {}, "neither a file here nor a data set"),
        ("owner/wiki.txt", {}, "does not exist"),
    ],
)
def test_a_bad_name_is_explained(name, options, message):
    with pytest.raises(nspeed.InputError, match=message):
        read(name, **options)


def test_the_command_measures_a_hub_data_set_like_its_text(tmp_path):
    (tmp_path / "text.txt").write_text(TRAINING_TEXT)
    command = ["perplexity", "-m", tiny_checkpoint(tmp_path / "tiny"), "-c", 16, "-t", 1, "--dataset"]
    from_hub = ns_json(*command, "owner/wiki", "--dataset_config", "raw", "--split", "train")
    assert from_hub["results"] == ns_json(*command, "text.txt")["results"]
