"""The calibration text, as windows of tokens: a data set's, or text that the model writes itself."""

import logging
from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

import numpy as np

from nspeed.errors import InputError
from nspeed.formats.source import Progress, progress_counter
from nspeed.quantize.options import QuantizeOptions
from nspeed.runtime.model import Model
from nspeed.runtime.tokenizer.tokenizer import Tokenizer

# A shuffle draws from this many times the text that it needs, so a huge data set is not read to its end.
_POOL = 32
_FEW_TOKENS = 2048
# The prompts for synthetic text. Any few in a row differ widely, so that a small count is varied too.
_OPENINGS = (
    "The old harbour town was founded in",
    "import os\nimport sys\n\n\ndef",
    "Explain to a beginner how",
    "Die Geschichte der Stadt beginnt",
    '"We should not have come here," she',
    "Problem 4. Let x and y be positive integers with",
    "Installation\n\nTo set up the server, first",
    "Write a short letter to",
    "在过去的十年里",
    "#include <stdio.h>\n\nstatic int",
    "Abstract. We study the effect of",
    "What are the main differences between",
    "El gobierno anunció ayer que",
    "The central bank said on Tuesday",
    '{\n  "name":',
    "Write a function that",
    "Жизнь людей изменилась, потому что",
    "Section 2. The parties agree that",
    "Ingredients:\n- 2 cups of",
    "Give me step-by-step advice on",
    "Il était une fois",
    "const response = await",
    "Patients with these symptoms are usually",
    "I tried this last week, and honestly",
)
_REQUESTS = ("Explain", "Write", "What", "Give")  # An opening that starts so goes to a chat model as a request.

_log = logging.getLogger("nspeed")


def check_exists(calib: str) -> None:
    """A mistyped file should not wait for a model's download. It is not opened, since it may be a pipe."""
    from nspeed.datasets.hub import is_hub_name

    if not is_hub_name(calib):
        try:
            Path(calib).stat()
        except (OSError, ValueError):
            raise InputError(f"{calib} does not exist. Name a text file or a hub data set.") from None


def framing(tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The special tokens that the model expects before a text, and after it."""
    framed, bare = tokenizer.encode("a"), tokenizer.encode("a", False)
    start = next((at for at in range(len(framed)) if framed[at : at + len(bare)] == bare), len(framed))
    return framed[:start], framed[start + len(bare) :]


def read_windows(options: QuantizeOptions, tokenizer: Tokenizer, length: int) -> list[list[int]]:
    from nspeed.datasets import Corpus, Dataset

    assert options.calib is not None
    before, after = framing(tokenizer)
    size = max(1, length - len(before) - len(after))
    part = {"field": options.calib_field, "config": options.calib_config, "split": options.calib_split}
    dataset = Dataset(options.calib, encoding=options.encoding, **part)
    with Corpus(dataset, ("train", "validation")) as corpus:
        wanted, pool = size * options.calib_iters, _POOL if options.calib_shuffle else 1
        ids = corpus.tokens(lambda text: tokenizer.encode(text, False), wanted * pool)
    if not ids:
        raise InputError(f"{options.calib} is empty: it holds no tokens. Name a data set that has some.")
    if len(ids) < wanted:
        advice = " Expect little gain from so few." if len(ids) < _FEW_TOKENS else ""
        _log.warning("%s has only %d of the %d tokens that were asked for.%s", options.calib, len(ids), wanted, advice)
    starts = np.arange(0, len(ids) if len(ids) < wanted else len(ids) - size + 1, size)
    if options.calib_shuffle:
        starts = np.random.default_rng(options.calib_seed).permutation(starts)
    return [[*before, *ids[start : start + size], *after] for start in starts[: options.calib_iters]]


def write_windows(
    path: Path, options: QuantizeOptions, length: int, threads: int, progress: Progress
) -> list[list[int]]:
    """Synthetic text: samples from the model in `path`, with nothing cut from its distribution but the far tail."""
    with Model.from_file(path, threads=threads, prefix_cache=False) as model:
        prompts = [_prompt(model, opening, length) for opening in islice(cycle(_OPENINGS), options.calib_iters)]
        advance = progress_counter(progress, sum(length - len(prompt) for prompt in prompts))

        def count(*_: object) -> bool:
            advance(1)
            return False

        windows = []
        for round_, start in enumerate(range(0, len(prompts), len(_OPENINGS))):
            batch = prompts[start : start + len(_OPENINGS)]
            results = model.generate(
                batch,
                do_sample=True,
                temperature=1.0,
                top_k=200,
                top_p=1.0,
                seed=options.calib_seed + round_,
                max_length=length,
                eos_token_id=[],
                batch_size=len(batch),
                stopping_criteria=count,
                ignore_generation_config=True,
            )
            windows += [_window(model, one.prompt_token_ids, one.token_ids, length) for one in results]
        return windows


def _prompt(model: Model, opening: str, length: int) -> list[int]:
    tokenizer, room = model.tokenizer, length // 2
    if tokenizer.chat_template and opening.startswith(_REQUESTS):
        chat = tokenizer.encode_chat([{"role": "user", "content": f"{opening} something of your choice."}])
        if len(chat) <= room:
            return chat
    before, after = framing(tokenizer)
    return [*before, *tokenizer.encode(opening, False)[: max(1, room - len(before) - len(after))], *after]


def _window(model: Model, prompt: Sequence[int], reply: Sequence[int], length: int) -> list[int]:
    if not model.engine.encoder:
        return [*prompt, *reply]
    after = framing(model.tokenizer)[1]
    return [*[*prompt[: len(prompt) - len(after)], *reply][: length - len(after)], *after]
