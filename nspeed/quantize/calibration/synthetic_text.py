"""Calibration text that the model writes itself, so that no data set is needed."""

from collections.abc import Sequence
from itertools import cycle, islice
from pathlib import Path

from nspeed.formats.source import Progress
from nspeed.quantize.calibration.text import framing
from nspeed.quantize.options import QuantizeOptions
from nspeed.runtime.model import Model

# Each leads into another kind of text. Any few in a row differ widely, so that a small count is varied too.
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
_REQUESTS = ("Explain", "Write", "What", "Give")


def write_windows(
    path: Path, options: QuantizeOptions, length: int, threads: int, progress: Progress
) -> list[list[int]]:
    """Sample from the model in `path`, with nothing cut from its distribution but the far tail."""
    with Model.from_file(path, threads=threads, prefix_cache=False) as model:
        prompts = [_prompt(model, opening, length) for opening in islice(cycle(_OPENINGS), options.calib_iters)]
        total, done = sum(length - len(prompt) for prompt in prompts), 0

        def count(*_: object) -> bool:
            nonlocal done
            done += 1
            progress(done, total)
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
