import itertools
import os

import pytest

from nspeed import ir
from nspeed.formats.model_file import ModelFile
from nspeed.formats.weights.sharding import Rows
from nspeed.runtime.parallel.sharding import ShardedGraph, by_heads, given_widths
from nspeed.utils import system


def test_each_head_is_given_once_by_a_rank_that_has_its_keys():
    for group, kv_heads, ranks in itertools.product(range(1, 8), range(1, 10), range(1, 13)):
        queries, keys = by_heads(group * kv_heads, kv_heads, ranks)
        given = [head for span, width in zip(queries, given_widths(queries), strict=True) for head in span[:width]]
        assert given == list(range(group * kv_heads))
        for own, own_keys in zip(queries, keys, strict=True):
            sharing = len(own) // len(own_keys)
            assert [head // group for head in own] == [key for key in own_keys for _ in range(sharing)]


def test_a_layer_takes_four_gathers_and_no_whole_matrix(f32_file):
    with ModelFile(f32_file) as file:
        entry, shapes = file.graph.entries[ir.DECODER], {name: weight.shape for name, weight in file.weights.items()}
    for rank in range(2):
        sharded = ShardedGraph(entry.nodes, ir.infer_widths(entry, shapes), entry.outputs[ir.LOGITS], shapes, rank, 2)
        assert [node.op for node in sharded.nodes].count("gather") == 4 * 2 + 1
        matrices = [node.weights["weight"] for node in sharded.nodes if node.op in ("linear", "embed")]
        assert all(isinstance(sharded.shards[name], Rows) for name in matrices)


@pytest.mark.parametrize(("sharing", "on_host", "expected"), [(2, 2, 4), (3, 3, 2), (1, 4, 3), (9, 9, 1)])
def test_the_ranks_on_a_host_divide_its_cores_and_its_quota(tmp_path, monkeypatch, sharing, on_host, expected):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in {"proc/self/cgroup": "0::/", "sys/fs/cgroup/cpu.max": "1200000 100000"}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    assert system.default_threads(tmp_path, sharing=sharing, on_host=on_host) == expected
