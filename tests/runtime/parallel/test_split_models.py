"""A model that is split over ranks gives the bits of one process, which other tests hold against transformers."""

import sys
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_softmax

import nspeed
from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.save import QuantizedTensor, save_model
from nspeed.formats.source import ModelSource
from nspeed.formats.weights.codes import Codes
from nspeed.formats.weights.ggml_blocks import BLOCK_FORMATS
from nspeed.formats.weights.weight_format import Tiled
from nspeed.quantize.weight_types import describe
from support import rank_jobs
from support.graphs import MIXED_WIDTH, mixed_model, write_graph
from support.models import qwen_vl, vision
from support.models.checkpoints import tiny_checkpoint
from support.models.family_cases import TOKENS, all_cases
from support.ranks import job_on_ranks
from support.weights.transforms import quantized, random_transform

CASES = {case.name: case for case in all_cases()}
# Between them these have every op. The heads of the third and fourth end inside a panel of 16 rows.
FAMILIES = (
    *("gpt2", "stablelm-12b", "bloom-6-heads", "mixtral-joint-window"),
    *("qwen3_next", "qwen3_5_text-odd"),
    *("falcon-7b", "gemma3_text", "deepseek_v3", "jamba", "t5-flan"),
    *("olmo3", "ministral3", "lfm3", "glm4"),
    *("nemotron_h-latent", "granitemoehybrid-odd"),
    *("gemma4_text-e2b", "gemma4_text-unusual", "gemma4_text-a4b", "gpt_oss"),
)
INT4 = Tiled("int4", 4, 32, bias=8)
TCQ4 = describe("tcq4", 0, False, "f16", "int8")


def converted(folder, name):
    (checkpoint := folder / name).mkdir()
    CASES[name].prepare(checkpoint)
    return nspeed.convert_model(checkpoint, folder / f"{name}.gguf")


def with_transforms(path, out, form):
    rng = np.random.default_rng(0)
    with ModelFile(path) as file:
        source, roles = file.source(), ir.matrix_roles(file.graph)
        transforms = {}
        tensors = dict(source.tensors)
        for name in (name for name, role in roles.items() if role == ir.Role.LINEAR):
            width = tensors[name].shape[-1]
            transform = transforms.setdefault(width, random_transform(width, rng, hadamard=0 if width % 16 else 16))
            tensors[name] = quantized(tensors[name].read(), form, transform)
        save_model(out, replace(source, tensors=tensors), {})
    return out


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("split")
    found = {name: converted(folder, name) for name in FAMILIES}
    variants = {
        "int4": ("bloom-6-heads", {"group_size": 32, "alg": "asym"}),
        "int4 experts": ("mixtral-joint-window", {}),
        "int4 latent": ("deepseek_v3", {}),
        "tcq5": ("bloom-6-heads", {"weight_dtype": "tcq5"}),
        "tcq4 experts": ("mixtral-joint-window", {"weight_dtype": "tcq4"}),
        "tcq3 latent": ("deepseek_v3", {"weight_dtype": "tcq3"}),
        "int4 joint gate": ("glm4", {}),
        "q4_0": ("gpt2", {"precision": "q4_0"}),
        "q8_0 experts": ("mixtral-joint-window", {"precision": "q8_0"}),
    }
    for name, (family, options) in variants.items():
        found[name] = nspeed.quantize_model(found[family], folder / f"{name}.gguf", method="rtn", threads=1, **options)
    for family in ("stablelm-12b", "mixtral-joint-window", "deepseek_v3", "lfm3"):  # The last has a tied head.
        out = folder / f"default-{family}.gguf"
        found[f"default {family}"] = nspeed.quantize_model(found[family], out, calib_iters=2, calib_len=32, threads=1)
    for family, form in (("stablelm-12b", TCQ4), ("bloom-6-heads", TCQ4), ("deepseek_v3", INT4)):
        found[f"transformed {family}"] = with_transforms(found[family], folder / f"transformed-{family}.gguf", form)
    return found


def assert_same_outputs(split, alone, ranks):
    assert split.keys() == alone.keys()
    for name, (used, logits, beams) in split.items():
        assert (used, beams) == (ranks, alone[name][2]), name
        np.testing.assert_array_equal(logits, alone[name][1], err_msg=name)


@pytest.mark.parametrize(("ranks", "names"), [(2, ("transformed stablelm-12b", "q8_0 experts")), (3, None)])
def test_ranks_give_the_logits_and_tokens_of_one_process(tmp_path, files, ranks, names):
    files, decoded = {name: files[name] for name in names or files}, files["stablelm-12b"]
    outputs, (tokens, (drawn, logprobs)) = job_on_ranks(ranks, tmp_path, rank_jobs.observe, files, TOKENS, decoded)
    alone, (expected, _) = rank_jobs.observe(files, TOKENS, decoded)
    assert_same_outputs(outputs, alone, ranks)
    assert tokens == expected
    # If the ranks had each drawn their own tokens, their caches would hold different texts.
    with nspeed.load(decoded, threads=1) as model:
        rows = log_softmax(model.logits(rank_jobs.PROMPT + drawn[:-1])[-len(drawn) :], axis=1)
    np.testing.assert_allclose(logprobs, rows[range(len(drawn)), drawn], atol=1e-5)


@pytest.mark.slow
def test_every_family_can_be_split(tmp_path):
    ranks = 5  # More than most of them have heads.
    files = {name: converted(tmp_path, name) for name in CASES}
    wide = tiny_checkpoint(tmp_path / "wide", hidden_size=256, intermediate_size=512)
    files["q4_k_m"] = nspeed.quantize_model(wide, tmp_path / "q4_k_m.gguf", precision="q4_k_m", method="rtn")
    outputs, _ = job_on_ranks(ranks, tmp_path, rank_jobs.observe, files, TOKENS)
    assert_same_outputs(outputs, rank_jobs.observe(files, TOKENS)[0], ranks)


@pytest.mark.parametrize(("write", "precision"), [(vision.llava, "q8_0"), (qwen_vl.write, None)])
def test_a_tower_on_rank_0_feeds_the_split_decoder(tmp_path, write, precision):
    write(tmp_path / "model")
    path = nspeed.convert_model(tmp_path / "model", tmp_path / "model.gguf")
    if precision:  # A token table of ggml blocks, of which the ranks re-tile only their shards.
        path = nspeed.quantize_model(path, tmp_path / "small.gguf", precision=precision, method="rtn", threads=1)
    asked = path, np.asarray(vision.picture(0))
    assert job_on_ranks(2, tmp_path, rank_jobs.describe, *asked) == rank_jobs.describe(*asked)


def test_ranks_split_every_kind_of_experts_and_shared_caches_and_get_an_images_rows(tmp_path):
    rng = np.random.default_rng(0)
    rows = {"embeddings": MIXED_WIDTH, "extras": 2 * MIXED_WIDTH}
    fed = {name: rng.normal(size=(40, width)).astype(np.float32) for name, width in rows.items()}
    fed |= {"coordinates": rng.integers(0, 30, (3, 40)), "spans": [(5, 36)]}
    asked = write_graph(tmp_path / "mixed.gguf", *mixed_model()), list(range(40)), fed
    logits, page_bytes = job_on_ranks(2, tmp_path, rank_jobs.fed_logits, *asked)
    expected, whole_page = rank_jobs.fed_logits(*asked)
    np.testing.assert_array_equal(logits, expected)
    assert page_bytes == whole_page // 2


def wide_model(path, form):
    """A tied table and many small matrices, each far smaller than the runs in which a file is mapped."""
    width, layers = 512, 240
    names = [f"layer{number}" for number in range(layers)]
    nodes = [ir.Node("tokens"), ir.Node("embed", (0,), {"weight": "table"})]
    nodes += [ir.Node("linear", (at,), {"weight": name}) for at, name in enumerate([*names, "table"], 1)]
    graph = ir.Graph({ir.DECODER: ir.Entry(tuple(nodes), {ir.LOGITS: len(nodes) - 1})}, 32)
    shapes = dict.fromkeys(names, (width, width)) | {"table": (64 * width, width)}
    panel = quantized(np.zeros((16, width)), form).codes(0, 16)

    def zeros(shape):
        return QuantizedTensor.of(shape, form, lambda start, stop: Codes.stacked([panel] * ((stop - start) // 16)))

    save_model(path, ModelSource({ir.GRAPH_KEY: ir.to_json(graph)}, {n: zeros(s) for n, s in shapes.items()}), {})
    return path


def test_ranks_agree_on_pages_and_states_that_are_made_again(tmp_path):
    path = converted(tmp_path, "qwen3_next")
    logits = job_on_ranks(2, tmp_path, rank_jobs.logits_after_giving_memory_back, path, TOKENS)
    with nspeed.load(path, threads=1) as model:
        np.testing.assert_array_equal(logits, model.logits(TOKENS))


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_a_rank_holds_only_its_share(tmp_path):
    forms = {"int8": Tiled("int8", 8, 32, bias=128), "q8_0": BLOCK_FORMATS["Q8_0"]}
    paths = [wide_model(tmp_path / f"{name}.gguf", form) for name, form in forms.items()]
    for path, growths in zip(paths, job_on_ranks(2, tmp_path, rank_jobs.growths, paths), strict=True):
        shares = np.array(growths) * 1e6 / path.stat().st_size
        assert ((shares > 0.45) & (shares < 0.6)).all(), (path.name, shares)
