"""Gives a loaded model the vision tower in its mmproj file. Nothing is read or imported for a run without images."""

from functools import partial
from pathlib import Path

from nspeed.errors import InputError, ModelFileError, OptionError
from nspeed.formats.model_file import ModelFile
from nspeed.formats.source import Metadata, ModelSource
from nspeed.media.settings import MediaSettings, media_settings
from nspeed.paths import PathLike
from nspeed.runtime.engine import Engine
from nspeed.runtime.memory import check_weights
from nspeed.runtime.model import Model
from nspeed.runtime.programs import TOKEN_TABLE, further_towers
from nspeed.runtime.tokenizer.tokenizer import Tokenizer
from nspeed.utils.validation import when_out_of_memory


class MmprojLoader:
    def __init__(self, model: Path, given: PathLike | None) -> None:
        self._model, self._given = model.absolute(), None if given is None else Path(given).expanduser()
        self._metadata: Metadata = {}
        self._holds_tower = False

    def check(self, text: ModelSource) -> None:
        """Note what the model's file has. A named file that does not fit it is refused before any weights load."""
        self._metadata, self._holds_tower = text.metadata, any(name.startswith("v.") for name in text.tensors)
        if self._given is None:
            return
        from nspeed.convert.mmproj.towers import require_fit

        if "image" in media_settings(text.metadata):
            raise OptionError(f"{self._model.name} has a vision tower of its own. Leave mmproj out.")
        if not self._given.is_file():
            raise ModelFileError(f"There is no mmproj file {self._given}. Check the path.")
        with ModelFile(self._given) as file:
            require_fit(file, text.metadata)

    def offer_to(self, model: Model) -> None:
        assert isinstance(model.engine, Engine)
        model.media.add_vision_tower = partial(self._add_to, model.engine, model.tokenizer)
        try:
            if self._given:
                model.media.require("image")
        except BaseException:
            model.close()
            raise

    @when_out_of_memory("The system refused the memory that the mmproj file needs. Close other programs.")
    def _add_to(self, engine: Engine, tokenizer: Tokenizer) -> dict[str, MediaSettings]:
        from nspeed.convert.mmproj.reader import TextModel
        from nspeed.convert.mmproj.search import FLAG, find_mmproj
        from nspeed.convert.mmproj.towers import read_towers, takes_mmproj

        if not takes_mmproj(self._metadata):
            return {}
        if TOKEN_TABLE not in engine.towers:
            raise InputError(
                f"{self._model.name} was made to take only text. For images, convert or quantize it again."
            )
        try:
            path = self._given or find_mmproj(self._model, self._metadata)
        except InputError:
            if not self._holds_tower:
                raise
            raise InputError(
                f"{self._model.name} holds its vision tower in Ollama's layout, which nspeed does not read. "
                f"For images, name llama.cpp's mmproj file of this model with {FLAG}."
            ) from None
        with ModelFile(path) as file:
            settings = read_towers(file, TextModel(self._metadata, tokenizer, engine.known_tokens))
            check_weights(file, interleave=False)
            file.retile(engine.threads)
            try:
                engine.towers.update(further_towers(file, file.graph.entries, engine.decoder))
            except ValueError as error:
                raise ModelFileError(f"{file.path} is damaged: {error}.") from None
        return settings
