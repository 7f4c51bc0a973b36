"""A model class for lm-evaluation-harness. Importing this module also registers it there, as "nspeed"."""

import json
import random
from collections import defaultdict
from collections.abc import Sequence
from itertools import islice
from typing import Any

from nspeed.api.load import load
from nspeed.errors import InputError, OptionError
from nspeed.paths import PathLike
from nspeed.runtime.model import Model
from nspeed.tools.likelihood import likelihoods
from nspeed.utils.extras import require
from nspeed.utils.validation import whole_number

require("eval", "lm_eval")

# Before we register: the harness lists its own models only while its registry is empty.
import lm_eval.models  # noqa: E402, F401
from lm_eval.api.model import TemplateLM  # noqa: E402
from lm_eval.api.registry import register_model  # noqa: E402
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text  # noqa: E402
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window  # noqa: E402
from tqdm import tqdm  # noqa: E402

_NEW_TOKENS = 256  # The harness's default.
_SAMPLING = ("temperature", "top_k", "top_p", "min_p")


@register_model("nspeed")
class HarnessModel(TemplateLM):  # type: ignore[misc]
    """`pretrained` is a loaded model, or what `nspeed.load` takes, with its `options`.

    Texts are tokenized, cut and windowed as the harness does it for transformers, so that the scores compare.
    """

    def __init__(
        self, pretrained: Model | PathLike, *, batch_size: int | str = 16, device: str = "cpu", **options: Any
    ) -> None:
        super().__init__()
        if device != "cpu":
            raise OptionError(f"device cannot be {device!r}. Use cpu, or an ONNX export with a provider.")
        if isinstance(pretrained, Model) and options:
            raise OptionError(f"The model is loaded already, so give {', '.join(options)} to nspeed.load.")
        if isinstance(batch_size, str):  # The harness's command line passes it as text.
            batch_size = int(batch_size) if batch_size.isdecimal() else 16 if batch_size == "auto" else batch_size
        self.batch_size = whole_number("batch_size", batch_size, 1)
        self.model = pretrained if isinstance(pretrained, Model) else load(pretrained, **options)
        self.max_length = self.model.context_length

    @property
    def eot_token_id(self) -> int | None:
        """As in the harness, only the tokenizer's own tokens count. The configs often name others."""
        tokenizer = self.model.tokenizer
        own = tokenizer.own_token_id("eos")
        return next(iter(tokenizer.eos_token_ids), None) if own is None else own

    @property
    def _prefix_token(self) -> int | None:
        bos = self.model.tokenizer.own_token_id("bos")
        return self.eot_token_id if bos is None else bos

    @property
    def prefix_token_id(self) -> int:
        """What a text with no context is scored after."""
        if (token := self._prefix_token) is None:
            raise InputError("This model has neither a BOS nor an EOS token, so it cannot score a text from its start.")
        return token

    @property
    def tokenizer_name(self) -> str:
        return str(self.model.path).replace("/", "__")

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.model.tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        """Without a generation prompt, the last message is left open for the model to continue."""
        text = self.model.tokenizer.chat_text(chat_history, add_generation_prompt)
        if add_generation_prompt:
            return text
        content = chat_history[-1]["content"]
        if (start := text.rfind(content.strip())) < 0:
            raise InputError("The model's chat template changes the last message, so the model cannot continue it.")
        # Some templates trim a message.
        kept = content.lstrip() if text.startswith(content.lstrip(), start) else content.strip()
        return text[:start] + kept

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        tokenizer = self.model.tokenizer
        if add_special_tokens is None:
            # A chat template writes BOS itself.
            prefix = "" if self._prefix_token is None else tokenizer.decode([self._prefix_token])
            add_special_tokens = not (prefix and string.startswith(prefix))
        return tokenizer.encode(string, add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: Sequence[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        pairs = [(context or [self.prefix_token_id], ending) for _, context, ending in requests]
        with _bar("Scoring", len(pairs), disable_tqdm) as bar:
            scores = likelihoods(self.model.engine, pairs, self.batch_size, bar.update)
        return [(score.logprob, score.greedy) for score in scores]

    def loglikelihood_rolling(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[float]:
        texts = [
            list(get_rolling_token_windows(self.tok_encode(request.args[0]), self.prefix_token_id, self.max_length, 1))
            for request in requests
        ]
        windows: list[Any] = [(None, *make_disjoint_window(window)) for text in texts for window in text]
        scores = iter(self._loglikelihood_tokens(windows, disable_tqdm))
        return [float(sum(logprob for logprob, _ in islice(scores, len(text)))) for text in texts]

    def generate_until(self, requests: Sequence[Any], disable_tqdm: bool = False) -> list[str]:
        groups: dict[str, list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            groups[json.dumps(request.args[1], sort_keys=True)].append(index)
        replies = [""] * len(requests)
        with _bar("Generating", len(requests), disable_tqdm) as bar:
            for indices in groups.values():
                options = self._generation_options(requests[indices[0]].args[1])
                # A call has one seed, and repeats of a sampled prompt must differ. Other calls keep the batch full.
                size = 1 if options["do_sample"] else 4 * self.batch_size
                indices.sort(key=lambda index: requests[index].args[0])
                for start in range(0, len(indices), size):
                    part = indices[start : start + size]
                    texts = self._generate([requests[index].args[0] for index in part], options)
                    for index, text in zip(part, texts, strict=True):
                        replies[index] = text
                        self.cache_hook.add_partial("generate_until", requests[index].args, text)
                    bar.update(len(part))
        return replies

    def _generation_options(self, given: dict[str, Any]) -> dict[str, Any]:
        options = dict(normalize_gen_kwargs(given, _NEW_TOKENS))
        options["stop_strings"] = [text for text in options.pop("until") if text]
        options["max_new_tokens"] = most = options.pop("max_gen_toks")
        if most >= self.max_length:
            raise InputError(f"The task asks for {most} new tokens, and the context holds only {self.max_length}.")
        unused = () if options["do_sample"] else _SAMPLING
        return {name: value for name, value in options.items() if name not in unused} | {"batch_size": self.batch_size}

    def _generate(self, contexts: list[str], options: dict[str, Any]) -> list[str]:
        room = self.max_length - options["max_new_tokens"]
        prompts = [self.tok_encode(context)[-room:] or [self.prefix_token_id] for context in contexts]
        if options["do_sample"]:
            options = {"seed": random.getrandbits(32), **options}  # The harness seeds `random`.
        if "max_length" in options:
            options = options | {"max_new_tokens": None}
        results = self.model.generate(prompts, **options)
        texts = (self.model.tokenizer.decode(result.token_ids, skip_special_tokens=True) for result in results)
        return [postprocess_generated_text(text, options["stop_strings"], None) for text in texts]


def _bar(description: str, total: int, disable: bool) -> Any:
    """None hides it unless stderr is a terminal."""
    return tqdm(desc=description, total=total, disable=disable or None)
