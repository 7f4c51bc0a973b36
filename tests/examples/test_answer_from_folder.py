import runpy
from pathlib import Path

import nspeed
from support.models.checkpoints import tiny_checkpoint
from support.models.encoders import QUERY, reference_scores, save_encoder, save_reranker

SCRIPT = Path(__file__).parents[2] / "examples" / "answer_from_folder.py"


def test_the_chat_gets_the_passages_that_the_reranker_likes_best(tmp_path, monkeypatch, capsys):
    passages = ["the quick fox", "a model", "the dog jumps", "foxes", "over there"]
    (notes := tmp_path / "notes").mkdir()
    (notes / "a.txt").write_bytes("\r\n\r\n".join(passages[:3]).encode("utf-8-sig"))
    (notes / "b.md").write_text("\n\n".join(passages[3:]))
    savers = {"sentence-transformers": save_encoder, "cross-encoder": save_reranker, "chat": tiny_checkpoint}
    folders = {owner: save(tmp_path / owner) for owner, save in savers.items()}
    load = nspeed.load
    monkeypatch.setattr(nspeed, "load", lambda name: load(folders[name.split("/")[0]], threads=1))
    monkeypatch.setattr("sys.argv", [str(SCRIPT), str(notes), QUERY, "chat"])
    (message,) = runpy.run_path(str(SCRIPT), run_name="__main__")["chat"]
    best = [passages[at] for at in reference_scores(folders["cross-encoder"], passages).argsort()[::-1][:3]]
    assert message["content"].split("\n\n")[:3] == best
    assert f"Sources: {notes}" in capsys.readouterr().out
