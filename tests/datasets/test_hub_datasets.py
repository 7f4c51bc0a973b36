"""Data sets from a mock hub, and from what its cache holds in an outage."""

import io

import huggingface_hub
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import nspeed
from nspeed.datasets import Corpus, Dataset
from support.commands import ns_json
from support.hub import mock_hub
from support.models.checkpoints import TRAINING_TEXT, tiny_checkpoint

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


def parquet(rows):
    file = io.BytesIO()
    pq.write_table(pa.table({"text": rows}), file)
    return file.getvalue()


@pytest.fixture(autouse=True)
def hub(tmp_path, monkeypatch):
    with mock_hub(tmp_path, monkeypatch) as mock:
        for (repo, branch), files in REPOS.items():
            mock.publish(repo, {name: parquet(rows) for name, rows in files.items()}, branch)
        yield mock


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


def test_a_data_sets_own_files_serve_in_an_outage_too(hub):
    read("owner/private")
    hub.online = False
    assert read("owner/private") == "own"


def test_a_part_of_a_split_never_passes_for_the_whole(hub):
    read("owner/wiki", 5, config="raw")
    hub.online = False
    assert read("owner/wiki", 5, config="raw") == "first"
    with pytest.raises(nspeed.InputError, match=r"incomplete.* lacks raw/test/0001\.parquet"):
        read("owner/wiki", config="raw")


def test_the_cached_split_never_stands_in_for_the_usual_one(hub):
    read("owner/wiki", config="raw", split="train")
    hub.online = False
    with pytest.raises(nspeed.InputError, match="lacks raw/test/0000"):
        read("owner/wiki", config="raw")


@pytest.mark.parametrize(("numbers", "message"), [([0], "file after"), ([1], "file before"), ([0, 1], None)])
def test_without_a_listing_the_names_tell_what_is_missing(hub, numbers, message):
    names = [f"data/train-0000{number}-of-00002.parquet" for number in range(2)]
    hub.publish("owner/two", {name: parquet([text]) for name, text in zip(names, "ab", strict=True)})
    for number in numbers:
        huggingface_hub.hf_hub_download("owner/two", names[number], repo_type="dataset")
    hub.online = False
    with pytest.raises(nspeed.InputError, match="--split: train"):
        read("owner/two")
    if message:
        with pytest.raises(nspeed.InputError, match=message):
            read("owner/two", split="train")
    else:
        assert read("owner/two", split="train") == "a\n\nb"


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
