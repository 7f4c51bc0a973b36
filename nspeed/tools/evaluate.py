"""Runs lm-evaluation-harness's tasks on a model."""

import difflib
import logging
import random
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from nspeed.datasets.files import file_rows
from nspeed.errors import Error, InputError, OptionError
from nspeed.runtime.model import Model
from nspeed.utils.extras import require

log = logging.getLogger("nspeed")

LAMBADA = "lambada_openai"
_SEED, _FEWSHOT_SEED = 0, 1234  # The harness's own defaults, so that it picks the same examples.
# The harness's 100,000 take minutes over LAMBADA. With these, a standard error is itself good to about 2%.
_BOOTSTRAP_ROUNDS = 1000


def load_tasks(
    names: Sequence[str] = (),
    *,
    lambada: Path | None = None,
    encoding: str | None = None,
    include_paths: Sequence[Path] = (),
    most_passages: int | None = None,
) -> dict[str, Any]:
    """Tasks by name, pattern or YAML file, with their data.

    `lambada` is a file to run the LAMBADA task on. It is read no further than `most_passages`.
    """
    passages = None if lambada is None else _passages(lambada, encoding, most_passages)
    for folder in include_paths:
        if not folder.is_dir():
            raise InputError(f"{folder} is not a folder. Name one that holds the tasks' YAML files.")
    require("eval", "lm_eval")
    from lm_eval.tasks import TaskManager

    with _harness_failures("load the tasks"):
        # Indexing the harness's thousands of files takes seconds, so it waits until a name calls for it.
        manager = TaskManager(include_path=list(include_paths), include_defaults=False)
        if not set(manager.all_subtasks).issuperset(names):
            manager = TaskManager(include_path=list(include_paths))
        tasks: list[Any] = list(dict.fromkeys(match for name in names for match in _matches(manager, name)))
        loaded: dict[str, Any] = manager.load(tasks if passages is None else [*tasks, _lambada_task(passages)])
    return loaded


def evaluate(
    model: Model,
    tasks: dict[str, Any],
    *,
    limit: int | None = None,
    num_fewshot: int | None = None,
    chat: bool = False,
    system: str | None = None,
    batch_size: int = 16,
    samples: bool = False,
    unsafe_code: bool = False,
) -> dict[str, Any]:
    """The harness's results for what `load_tasks` gave. With `samples`, they have each example's too."""
    from lm_eval import evaluator

    from nspeed.tools.harness import HarnessModel

    for name, task in tasks["tasks"].items():
        if getattr(task, "UNSAFE_CODE", False) and not unsafe_code:
            raise OptionError(f"{name} runs code that the model writes. To allow it, add --confirm_run_unsafe_code.")
        own = task.get_config("num_fewshot")
        if own == 0 and num_fewshot:
            log.warning("%s is defined without examples, so --num_fewshot does not apply to it.", name)
        task.set_config(key="num_fewshot", value=(own or 0) if num_fewshot is None or own == 0 else num_fewshot)
        task.set_fewshot_seed(seed=_FEWSHOT_SEED)
    random.seed(_SEED)
    np.random.seed(_FEWSHOT_SEED)
    with _harness_failures("run the tasks"):
        results: dict[str, Any] = evaluator.evaluate(
            lm=HarnessModel(model, batch_size=batch_size),
            task_dict=tasks,
            limit=limit,
            bootstrap_iters=_BOOTSTRAP_ROUNDS,
            log_samples=samples,
            system_instruction=system,
            apply_chat_template=chat,
            fewshot_as_multiturn=chat,
            confirm_run_unsafe_code=unsafe_code,
        )
    return results


@contextmanager
def _harness_failures(action: str) -> Iterator[None]:
    """A task is a program with its own data, and can fail in any way. What it prints is no result."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (Error, MemoryError, BrokenPipeError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:400].rstrip(".")
        raise InputError(f"The harness could not {action}: {type(error).__name__}: {cause}.") from error


def _is_task_file(name: str) -> bool:
    return name.endswith((".yaml", ".yml")) and Path(name).is_file()


def _matches(manager: Any, name: str) -> list[str]:
    found: list[str] = [name] if _is_task_file(name) else manager.match_tasks([name])
    if not found:
        close = difflib.get_close_matches(name, manager.all_tasks)
        hint = f"Did you mean {' or '.join(close)}?" if close else "`lm-eval ls tasks` lists them."
        raise OptionError(f"There is no task {name!r}. {hint}")
    return found


def _passages(path: Path, encoding: str | None, most: int | None) -> list[str]:
    with closing(file_rows(path, encoding)) as rows:
        passages = list(islice(filter(str.strip, rows), most))
    if not passages:
        raise InputError(f"{path} has no passages. Give one on each line, as text or as JSON with the field 'text'.")
    for number, text in enumerate(passages, 1):
        context, _, word = text.rpartition(" ")
        if not context.strip() or not word:
            raise InputError(f"Passage {number} of {path} does not end in a space and a word to predict. Correct it.")
    return passages


def _lambada_task(passages: list[str]) -> Any:
    """The harness's own definition of the task, with other data."""
    import datasets
    import lm_eval.tasks
    import yaml
    from lm_eval.api.task import ConfigurableTask

    class LocalTask(ConfigurableTask):  # type: ignore[misc]
        def download(self, *args: object, **kwargs: object) -> None:
            self.dataset = {"test": datasets.Dataset.from_dict({"text": passages})}

    definition = Path(lm_eval.tasks.__file__).parent / "lambada" / f"{LAMBADA}.yaml"
    return LocalTask(config=yaml.safe_load(definition.read_text(encoding="utf-8")))
