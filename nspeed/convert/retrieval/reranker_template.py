"""The text in which a language model is asked whether a document answers a query."""

import logging
from pathlib import Path

from nspeed.convert.config import Config
from nspeed.convert.tokenizer.chat_templates import DEFAULT, tokenizer_templates
from nspeed.errors import CheckpointError, Error
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_json
from nspeed.formats.retrieval import DOCUMENT, PROMPT, QUERY, RetrievalSettings, is_template
from nspeed.formats.source import Metadata
from nspeed.runtime.chat.template import render_chat

log = logging.getLogger("nspeed")

_OWN_PROMPT = "(the template's)"
# Qwen3-Reranker was trained with these, and its first release has them only in its model card.
QWEN3_TEMPLATE = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
    'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    f"<|im_start|>user\n<Instruct>: {PROMPT}\n<Query>: {QUERY}\n<Document>: {DOCUMENT}<|im_end|>\n"
    "<|im_start|>assistant\n<think>\n\n</think>\n\n"
)
QWEN3_PROMPT = "Given a web search query, retrieve relevant passages that answer the query"


def with_chat_template(
    settings: RetrievalSettings, folder: Path, metadata: Metadata, options: Config
) -> RetrievalSettings:
    """Add what the chat template makes of the roles "query" and "document", if it has a place for them.

    sentence-transformers gives it a prompt as the system message, and `options` as its variables.
    """
    if (template := tokenizer_templates(folder).get(DEFAULT)) is None:
        return settings
    variables, prompted = options.without("add_generation_prompt").values, options.flag("add_generation_prompt")

    def render(**texts: str) -> str:
        chat = [{"role": role, "content": text} for role, text in texts.items()]
        try:
            return render_chat(template, chat, get_json(metadata, keys.SPECIAL_TOKENS, {}), prompted, None, variables)
        except Error as error:
            raise CheckpointError(
                f"The chat template in {folder} cannot frame a query and a document: {error}"
            ) from None

    if not is_template(plain := render(query=QUERY, document=DOCUMENT)):
        return settings
    if any(settings.prompts.values()):
        text = render(system=PROMPT, query=QUERY, document=DOCUMENT)
        before, has_place, after = text.partition(PROMPT)
        # With no prompt, a template may have words of its own in that place.
        own = plain.removeprefix(before).removesuffix(after)
        if has_place and is_template(text) and (settings.prompt(None) or before + own + after == plain):
            prompts = {
                name: prompt or own
                for name, prompt in settings.prompts.items()
                if prompt or before + own + after == plain
            }
            name = settings.default_prompt or _OWN_PROMPT
            return RetrievalSettings({name: own} | prompts, name, template=text)
        log.warning("The chat template has no fixed place for a prompt, so the model's prompts are left out.")
    return RetrievalSettings(template=plain)
