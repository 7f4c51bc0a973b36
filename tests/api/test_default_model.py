"""The default model is large, so an upgrade must find the copy that an earlier release has cached."""

from nspeed import model_cache
from nspeed.api.load import fallback_path


def test_the_default_model_keeps_its_folder_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NSPEED_CACHE", str(tmp_path))
    monkeypatch.setattr(model_cache, "_fill", lambda path, build: None)
    assert fallback_path().parent == tmp_path / "SmolLM2-360M-Instruct-int8-g128-7fce4b9f0693d4ea"
