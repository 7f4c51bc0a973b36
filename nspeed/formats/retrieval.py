"""What the file of an embedder or a reranker says about its texts. The arithmetic is in its graph."""

import json
import re
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field

from nspeed.errors import OptionError
from nspeed.formats.gguf.metadata import damaged_key, get_int, get_json, get_str
from nspeed.formats.gguf.tokenizer_keys import CHAT_TEMPLATE
from nspeed.formats.source import Metadata
from nspeed.utils.validation import listed

SETTINGS_KEY = "nspeed.retrieval"
PADDING_TOKEN = "nspeed.padding_token"
POOLING_TYPE = "pooling_type"  # llama.cpp's key, under the architecture's name.
_LLAMA_CPP_TEMPLATE = f"{CHAT_TEMPLATE}.rerank"
PROMPT, QUERY, DOCUMENT = "{prompt}", "{query}", "{document}"
_FIELD = re.compile(f"({'|'.join(map(re.escape, (PROMPT, QUERY, DOCUMENT)))})")


def is_template(text: str) -> bool:
    """Whether it has one place for the query, one for the document, and at most one for the prompt."""
    return text.count(QUERY) == text.count(DOCUMENT) == 1 and text.count(PROMPT) <= 1


def padding_of(metadata: Metadata) -> tuple[int, int] | None:
    """The token that RoBERTa does not count when it numbers positions, and the position that this has instead."""
    if PADDING_TOKEN not in metadata:
        return None
    key = f"{get_str(metadata, 'general.architecture', '')}.context_length"
    if not 0 < (rows := get_int(metadata, key, 0)) < 2**31:
        raise damaged_key(key)
    return get_int(metadata, PADDING_TOKEN, 0), rows - 1


@dataclass(frozen=True)
class RetrievalSettings:
    prompts: Mapping[str, str] = field(default_factory=dict)  # By name.
    default_prompt: str | None = None  # The name of the one that a text gets unless the caller names another.
    include_prompt: bool = True  # Whether the prompt's tokens are pooled with the text's.
    normalized: bool = False  # Whether the graph gives vectors of length 1.
    template: str | None = None  # How a language model is asked about a pair. Otherwise the tokenizer frames it.

    @classmethod
    def read(cls, metadata: Metadata) -> "RetrievalSettings":
        if SETTINGS_KEY not in metadata:  # llama.cpp's file has no prompts, and the graph for it normalises.
            stated = get_str(metadata, _LLAMA_CPP_TEMPLATE, None)
            if stated is not None and not is_template(stated):
                raise damaged_key(_LLAMA_CPP_TEMPLATE)
            return cls(
                normalized=f"{get_str(metadata, 'general.architecture', '')}.{POOLING_TYPE}" in metadata,
                template=stated,
            )
        try:
            settings = cls(**get_json(metadata, SETTINGS_KEY, {}))
        except TypeError:
            raise damaged_key(SETTINGS_KEY) from None
        prompts, template = settings.prompts, settings.template
        if not (
            isinstance(prompts, dict)
            and all(isinstance(text, str) for text in prompts.values())
            and settings.default_prompt in (None, *prompts)
            and type(settings.include_prompt) is type(settings.normalized) is bool
            and (template is None or (isinstance(template, str) and is_template(template)))
        ):
            raise damaged_key(SETTINGS_KEY)
        return settings

    def keys(self) -> dict[str, str]:
        return {SETTINGS_KEY: json.dumps(asdict(self))}

    def prompt(self, name: str | None) -> str:
        if name is None:
            return "" if self.default_prompt is None else self.prompts[self.default_prompt]
        if not isinstance(name, str) or name not in self.prompts:
            known = (
                f"Use {listed([*map(repr, self.prompts)]):.500}" if self.prompts else "Put its text in front yourself"
            )
            raise OptionError(f"The model has no prompt named {name!r:.60}. {known}.")
        return self.prompts[name]

    def framed(self, prompt: str, query: str, document: str) -> list[tuple[str, bool]]:
        """The template's pieces in order, each with whether it is the caller's text."""
        template = self.template or QUERY + DOCUMENT
        if PROMPT not in template:
            template = template.replace(QUERY, PROMPT + QUERY)
        given = {QUERY: query, DOCUMENT: document}
        pieces = filter(None, _FIELD.split(template))
        return [(prompt if one == PROMPT else given.get(one, one), one in given) for one in pieces]
