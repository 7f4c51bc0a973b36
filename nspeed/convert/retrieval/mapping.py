"""Adds to a family's tensor map what makes it an embedder or a reranker. How to pool is never guessed."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from nspeed.convert import families
from nspeed.convert.binding import bind
from nspeed.convert.config import Config, optional_config
from nspeed.convert.hparams import HParams
from nspeed.convert.layers import encoder, pooling
from nspeed.convert.readers.shards import read_tensors
from nspeed.convert.retrieval import reranker_template
from nspeed.convert.retrieval.pipeline import MODEL_SETTINGS, MODULES_FILE, WEIGHT_FILES, Module, read_modules
from nspeed.convert.tensor_map import AnyOf, Source, TensorMap
from nspeed.convert.tensors import pick_rows
from nspeed.convert.tokenizer import encoder_steps
from nspeed.convert.tokenizer.hf_tokenizer import load_tokenizer
from nspeed.errors import CheckpointError, OptionError
from nspeed.formats.gguf import tokenizer_keys as keys
from nspeed.formats.gguf.metadata import get_str
from nspeed.formats.retrieval import RetrievalSettings
from nspeed.formats.source import Metadata, MetadataValue
from nspeed.utils.typed_values import TEXT
from nspeed.utils.validation import choose, listed

log = logging.getLogger("nspeed")

# By sentence-transformers' name: ours, and the end of the flag that older files have. Vectors are joined in this order.
MODES = {
    "cls": ("cls", "cls_token"),
    "max": ("max", "max_tokens"),
    "mean": ("mean", "mean_tokens"),
    "mean_sqrt_len_tokens": ("mean_sqrt_len", "mean_sqrt_len_tokens"),
    "weightedmean": ("weighted_mean", "weightedmean_tokens"),
    "lasttoken": ("last", "lasttoken"),
}
_ACTIVATIONS = {"Identity": "", "Tanh": "tanh", "ReLU": "relu", "GELU": "gelu", "SiLU": "silu", "Sigmoid": "sigmoid"}
_VECTOR, _SCORES = "sentence_embedding", "scores"
_STATES, _CLASSIFIER, _LOGITS = "feature-extraction", "sequence-classification", "text-generation"
_TOKENIZER_CONFIG = "tokenizer_config.json"


@dataclass(frozen=True)
class Retrieval:
    """What is left to write once the tokenizer has been read."""

    settings: RetrievalSettings
    transformer: Config  # That module's settings.
    is_reranker: bool
    token_types: int  # The rows of the model's table, or 0.

    def keys(self, folder: Path, metadata: Metadata) -> dict[str, MetadataValue]:
        """`folder` has the tokenizer's files, and `metadata` its keys."""
        settings, document = self.settings, get_str(metadata, keys.TOKENIZER_JSON)
        if self.transformer.flag("do_lower_case"):
            document = encoder_steps.with_lower_case(document)
        if self.is_reranker and self.token_types and (self.token_types == 1 or not _gives_token_types(folder)):
            document = encoder_steps.without_token_types(document)
        modalities = self.transformer.section("modality_config")
        if modalities.has("message") and not self.is_reranker:
            self.transformer.refuse("modality_config", "nspeed does not put an embedder's texts in a chat template")
        if self.is_reranker and not settings.template and (modalities.has("message") or not self.transformer.values):
            options = self.transformer.section("processing_kwargs").section("chat_template")
            settings = reranker_template.with_chat_template(settings, folder, metadata, options)
            if settings.template is None and modalities.has("message"):
                raise CheckpointError(
                    f"The chat template in {folder} must show a query and a document once each, as they are given. "
                    "Download the whole checkpoint again."
                )
        return {keys.TOKENIZER_JSON: document, **settings.keys()}


def _gives_token_types(folder: Path) -> bool:
    """transformers hands the model only the inputs that its tokenizer names."""
    stated = optional_config(folder / _TOKENIZER_CONFIG).values
    if isinstance(names := stated.get("model_input_names"), list):
        return "token_type_ids" in names
    return stated.get("tokenizer_class") != "TokenizersBackend"


def map_retrieval(tensor_map: TensorMap, config: Config, root: Path, given: str | None) -> Retrieval | None:
    """None for a model that generates text. `root` is the checkpoint's folder, and `given` the option `pooling`."""
    given = None if given is None else choose("pooling", given, pooling.POOLINGS)
    model_type = config.text("model_type")
    if model_type not in families.pooling_types():
        if given:
            raise OptionError(f"pooling is for the types {listed(families.pooling_types())}, not {model_type}.")
        if read_modules(root):
            log.warning(
                "nspeed does not pool a %s model, so it passes over %s and generates text.", model_type, MODULES_FILE
            )
        return None
    modules = read_modules(root)
    if modules and given:
        raise OptionError(f"{root / MODULES_FILE} says how this model pools. Leave pooling out.")
    transformer = modules[0].config if modules else Config({}, str(root))
    if (task := _task(tensor_map, config, transformer if modules else None, given)) is None:
        return None
    _check_transformer(transformer)
    stated = optional_config(root / MODEL_SETTINGS)
    settings, folder = _prompts(stated), modules[0].folder if modules else root
    head_names, was_tied = tensor_map.head_names, tensor_map.tied
    tensor_map.head_names, tensor_map.tied = (), True
    if task == _LOGITS:
        if not head_names:
            raise OptionError(f"A {model_type} reranker needs a classifier head, and {root} has none.")
        _map_answers(tensor_map, head_names, _answers(modules, folder, config), tied=was_tied)
        if given:
            prompts = {"query": reranker_template.QWEN3_PROMPT}
            settings = RetrievalSettings(prompts, "query", template=reranker_template.QWEN3_TEMPLATE)
    elif task == _CLASSIFIER:
        _require_kinds(modules, [])
        _map_classifier(tensor_map, config)
        tensor_map.left_out += head_names
    else:
        tensor_map.left_out += (*head_names, "classifier.", "score.")
        if given:
            pooling.set_keys(tensor_map, [given])
        else:
            settings = _map_modules(tensor_map, modules, stated, settings)
    if length := transformer.count("max_seq_length", 0) or _tokenizer_length(folder):
        most = HParams(tensor_map.metadata).count(pooling.MAX_LENGTH_KEY, length)
        tensor_map.set_keys({pooling.MAX_LENGTH_KEY: min(length, most)})
    types = tensor_map.tensors.get(f"{encoder.TOKEN_TYPES}.weight")
    is_reranker = task != _STATES or pooling.SCORES_KEY in tensor_map.metadata
    return Retrieval(settings, transformer, is_reranker, types.shape[0] if isinstance(types, Source) else 0)


def _task(tensor_map: TensorMap, config: Config, transformer: Config | None, given: str | None) -> str | None:
    """What is taken from the model, by sentence-transformers' name for it."""
    classes = config.values.get("architectures")
    classifies = isinstance(classes, list) and any(str(one).endswith("ForSequenceClassification") for one in classes)
    if transformer:
        return transformer.one_of("transformer_task", (_STATES, _CLASSIFIER, _LOGITS))
    if given and given != pooling.RANK:
        return _STATES
    if classifies or given:
        return _CLASSIFIER if classifies else _LOGITS
    if HParams(tensor_map.metadata).flag("attention.causal", True):
        return None
    raise CheckpointError(
        f"The checkpoint has no {MODULES_FILE}, which would say how its tokens' states become one vector. "
        f"Look that up in its model card, and give ns-convert or ns-quantize --pooling {listed(pooling.MODES)}."
    )


def _check_transformer(settings: Config) -> None:
    changes = ("config_args", "config_kwargs", "query_length", "document_length", "query_expansion")
    settings.refuse_any((*changes, "tokenizer_name_or_path"), "nspeed does not follow that setting")
    processing = settings.section("processing_kwargs").without("chat_template")
    processing.refuse_any(tuple(processing.values), "nspeed does not follow that setting")
    text = settings.section("modality_config").section("text")
    text.require("method", "forward")
    text.one_of("method_output_name", ("last_hidden_state", "logits"))


def _tokenizer_length(folder: Path) -> int:
    """0 if there is no limit, for which transformers writes a huge number."""
    length = optional_config(folder / _TOKENIZER_CONFIG).number("model_max_length", 0)
    return int(length) if length < 2**31 else 0


def _prompts(stated: Config) -> RetrievalSettings:
    section = stated.section("prompts")
    prompts = {name: section.text(name, "") for name in section.values}
    if (default := stated.text("default_prompt_name", "")) and default not in prompts:
        stated.refuse("default_prompt_name", "it has no prompt of that name")
    return RetrievalSettings(prompts, default or None)


def _require_kinds(modules: Sequence[Module], kinds: list[str]) -> None:
    if modules and (found := [module.kind for module in modules[1:]]) != kinds:
        raise CheckpointError(
            f"{modules[0].root / MODULES_FILE} has {found} after a model that gives scores, where nspeed runs only "
            f"{kinds}. Use another reranker."
        )


def _map_classifier(tensor_map: TensorMap, config: Config) -> None:
    labels = len(config.section("id2label").values) or config.count("num_labels", 2)
    if labels != 1:
        raise CheckpointError(
            f"The checkpoint is a classifier with {labels} labels, and a reranker gives one score. "
            "To use the model under it as an embedder, give --pooling."
        )
    families.map_classifier(tensor_map, config)
    pooling.set_keys(tensor_map, [pooling.RANK])


def _answers(modules: Sequence[Module], folder: Path, config: Config) -> list[int]:
    """The id of "yes", and that of "no" if its logit is subtracted."""
    _require_kinds(modules, ["LogitScore"])
    if modules:
        scorer = modules[1].config
        return [scorer.token_id(key) for key in ("true_token_id", "false_token_id") if "true" in key or scorer.has(key)]
    tokenizer = load_tokenizer(folder, config).backend_tokenizer
    ids = [tokenizer.token_to_id(text) for text in ("yes", "no", "<|im_start|>")]
    if None in ids:
        raise OptionError(f"pooling rank is for Qwen3-Reranker, whose tokens the tokenizer in {folder} lacks.")
    return ids[:2]


def _map_answers(tensor_map: TensorMap, head_names: Sequence[str], ids: list[int], *, tied: bool) -> None:
    """Of the LM head, only the rows of the answers are kept."""
    table = tensor_map.tensors["token_embd.weight"]
    assert isinstance(table, Source)
    if max(ids) >= table.shape[0]:
        raise CheckpointError(f"The reranker answers with the token {max(ids)}, and has only {table.shape[0]}.")
    names, rows = (*head_names, table.name) if tied else head_names, pick_rows(lambda _rows: np.array(ids))
    tensor_map["cls.output.weight"] = AnyOf(tuple(Source(name, table.shape, rows) for name in names))
    pooling.set_keys(tensor_map, [pooling.RANK])


def _map_modules(
    tensor_map: TensorMap, modules: Sequence[Module], stated: Config, settings: RetrievalSettings
) -> RetrievalSettings:
    running = [module for module in modules[1:] if module.kind != "Dropout"]
    kinds = [module.kind for module in running]
    if kinds[:1] != ["Pooling"] or not {*kinds[1:]} <= {"Dense", "LayerNorm", "Normalize"}:
        raise CheckpointError(
            f"{modules[0].root / MODULES_FILE} has {kinds} after the model, where nspeed runs one Pooling and then any "
            "Dense, LayerNorm and Normalize. Use a model that gives one vector for a text."
        )
    pooler, *later = running
    modes = _modes(pooler.config)
    pooling.set_keys(tensor_map, modes, len(later))
    width = len(modes) * HParams(tensor_map.metadata).width
    for index, module in enumerate(later, pooling.FIRST_MODULE):
        width = _map_module(tensor_map, module, index, width)
        module.config.require("module_input_name", _VECTOR)
        if module is later[-1] and width == 1 and module.config.text("module_output_name", _VECTOR) == _SCORES:
            tensor_map.set_keys({pooling.SCORES_KEY: True})
        else:
            module.config.require("module_output_name", _VECTOR)
    if is_cut := stated.count("truncate_dim", width) < width:
        tensor_map.set_keys({pooling.DIMENSIONS_KEY: stated.count("truncate_dim")})
    normalized = kinds[-1] == "Normalize" and not is_cut
    return replace(settings, include_prompt=pooler.config.flag("include_prompt", True), normalized=normalized)


def _modes(config: Config) -> list[str]:
    if not config.has("pooling_mode"):
        # With every flag off, sentence-transformers takes the mean.
        return [ours for ours, flag in MODES.values() if config.flag(f"pooling_mode_{flag}")] or ["mean"]
    stated = config.values["pooling_mode"]
    names = stated if isinstance(stated, list) else [stated]
    if not names or not all(TEXT.accepts(name) and name in MODES and names.count(name) == 1 for name in names):
        config.refuse("pooling_mode", f"nspeed has the modes {listed(MODES)}, each at most once")
    return [MODES[name][0] for name in names]


def _map_module(tensor_map: TensorMap, module: Module, index: int, width: int) -> int:
    """Returns the width of the module's output."""
    config, own = module.config, TensorMap(tensor_map.architecture, base_prefix="")
    settings: dict[str, MetadataValue] = {"kind": "layer_norm" if module.kind == "LayerNorm" else module.kind.lower()}
    if module.kind == "LayerNorm":
        own.norm(f"norm_{index}", "norm", width, bias=True)
    elif module.kind == "Dense":
        outputs, named = config.count("out_features"), config.text("activation_function", "torch.nn.Tanh")
        if not named.startswith("torch.") or (activation := _ACTIVATIONS.get(named.rpartition(".")[2])) is None:
            config.refuse("activation_function", f"nspeed has only torch's {listed(_ACTIVATIONS)}")
        settings |= {"activation": activation, "residual": config.flag("use_residual")}
        own.linear(f"dense_{index}", "linear", width, outputs, bias=config.flag("bias", True))
        if settings["residual"] and outputs != width:
            own.linear(f"dense_{index}_residual", "residual", width, outputs, bias=False)
        width = outputs
    if module.has_weights:
        if not (found := [module.folder / name for name in WEIGHT_FILES if (module.folder / name).is_file()]):
            raise CheckpointError(f"{module.folder} has no {listed(WEIGHT_FILES)}. Download the whole checkpoint.")
        tensor_map.tensors |= bind(own, read_tensors(found[0]))
    tensor_map.set_keys({pooling.module_key(index, name): value for name, value in settings.items()})
    return width
