"""Tiny random models that are valid. Between them they have every op and attribute, at sizes that fit no vector."""

from fuzz.seed_weights import Weights

from nspeed import ir

CONTEXT = 320
VOCABULARY = 19
OPENER, BLANK, BOUNDARY, LEADER = 3, 4, 5, 6


class _Model:
    def __init__(self, rng):
        self.width = rng.choice([1, 7, 16, 20, 32, 32, 48, 64, 72, 130, 256, 256])
        # Most of ggml's types need rows of 256.
        self.rng, self.g, self.w = rng, ir.Builder(), Weights(rng, rng.random() < (0.8 if self.width == 256 else 0.3))
        self.is_pooled = False
        self.table = self.w.matrix(VOCABULARY, self.width)

    def maybe(self, value):
        return value if self.rng.random() < 0.4 else None

    def bias(self, width):
        return self.w.vector(width) if self.maybe(True) else None

    def linear(self, x, inputs, outputs):
        return self.g.linear(x, self.w.matrix(outputs, inputs), self.bias(outputs))

    def norm(self, x, width, head_dim=None):
        size = self.rng.choice([width, head_dim or width])
        if self.maybe(True):
            return self.g.layer_norm(x, self.w.vector(size), self.bias(size), eps=1e-5, head_dim=head_dim)
        return self.g.rms_norm(x, self.w.vector(size), eps=1e-5, head_dim=head_dim)

    def heads(self):
        kv_heads = self.rng.randint(1, 2)
        return (
            kv_heads * self.rng.randint(1, 3),
            kv_heads,
            self.rng.choice([2, 6, 16, 34]),
            self.rng.choice([1, 16, 21]),
        )

    def angles(self, pairs, positions):
        long = self.rng.choice([{}, {}, {"dynamic_factor": 2}, {"long_frequencies": [0.1] * pairs}])
        axes = None if positions else self.maybe(self.rng.choices(range(3), k=pairs))
        return self.g.rope_angles([0.5] * pairs, positions=positions, axes=axes, long_after=4 if long else None, **long)

    def attention(self, x, positions=None, **sight):
        g, rng, (heads, kv_heads, dim, value_dim) = self.g, self.rng, self.heads()
        widths = [heads * dim, kv_heads * dim, kv_heads * value_dim]
        if self.maybe(True):
            q, k, v = g.split(self.linear(x, self.width, sum(widths)), widths)
        else:
            q, k, v = (self.linear(x, self.width, width) for width in widths)
        if self.maybe(True):
            q, k = self.norm(q, widths[0], dim), self.norm(k, widths[1], dim)
        if positions or self.maybe(True):
            angles, kinds = self.angles(rng.randint(1, dim // 2), positions), rng.choices([True, True, False], k=2)
            q, k = (
                g.rope(one, angles, head_dim=dim, interleaved=kind) for one, kind in zip((q, k), kinds, strict=True)
            )
        if sight.keys() <= {"restart_after"}:
            sight |= {"window": self.maybe(rng.choice([1, 5, 40])), "alibi": self.maybe([0.5] * heads)}
        elif sight == {"causal": False} and self.is_pooled:
            sight |= {"window": self.maybe(rng.choice([1, 5, 40]))}
        if self.maybe(True):
            sight |= {"bias": self.w.vector(3, heads), "buckets": rng.choices(range(3), k=rng.choice([1, 5, 41]))}
        sight |= {"sinks": self.bias(heads), "spans": not sight.get("alibi") and self.maybe(True)}
        mixed = g.attention(q, k, v, heads=heads, kv_heads=kv_heads, scale=0.1, softcap=self.maybe(9), **sight)
        if self.maybe(True):  # A layer that shares the cache.
            q = self.linear(mixed, heads * value_dim, widths[0])
            mixed = g.attention(q, k, v, heads=heads, kv_heads=kv_heads, scale=0.1, **sight)
        return self.linear(mixed, heads * value_dim, self.width)

    def cross_attention(self, x, source):
        heads, kv_heads, dim, value_dim = self.heads()
        q = self.linear(x, self.width, heads * dim)
        k, v = (self.linear(source, self.width, kv_heads * size) for size in (dim, value_dim))
        mixed = self.g.cross_attention(q, self.norm(k, kv_heads * dim), v, heads=heads, kv_heads=kv_heads, scale=0.1)
        return self.linear(mixed, heads * value_dim, self.width)

    def mlp(self, x):
        inner = self.rng.choice([3, 32, 70])
        y = self.g.activation(self.linear(x, self.width, inner), self.rng.choice(ir.ACTIVATIONS))
        return self.linear(y * self.linear(x, self.width, inner) if self.maybe(True) else y, inner, self.width)

    def experts(self, x):
        rng, count, inner = self.rng, self.rng.choice([2, 4, 6]), self.rng.choice([3, 16, 32])
        rows = rng.choice([{"gate": inner, "up": inner}, {"gate": 2 * inner}, {"up": inner}])
        shapes = {role: (count, size, self.width) for role, size in rows.items()}
        shapes |= {"router": (count, self.width), "down": (count, self.width, inner)}
        names = {role: self.w.matrix(*shape, alone=False) for role, shape in shapes.items()}
        vectors = {f"{role}_bias": (count, size) for role, size in {**rows, "down": self.width}.items()}
        vectors |= dict.fromkeys(("bias", "router_bias", "scales"), (count,))
        names |= {role: self.w.vector(*shape) for role, shape in vectors.items() if self.maybe(True)}
        routing = {
            "scoring": rng.choice(["softmax", "sigmoid"]),
            "groups": self.maybe((2, 1, rng.randint(1, count // 2))),
            "router_input": self.norm(x, self.width) if self.maybe(True) else None,
            **{name: self.maybe(2) for name in ("limit", "alpha", "up_offset") if "gate" in rows},
        }
        y = self.g.experts(x, names, activation="silu", used=rng.randint(1, count // 2), normalize=True, **routing)
        return self.g.scale(y, rng.choice([1, 2]))

    def by_head(self, x):
        heads, inputs, passed, outputs = 2, self.rng.choice([5, 32]), self.rng.choice([0, 3]), self.rng.choice([9, 70])
        x = self.linear(x, self.width, heads * (inputs + passed))
        y = self.g.head_linear(x, self.w.matrix(heads, outputs, inputs, alone=False))
        return self.linear(y, heads * (passed + outputs), self.width)

    def columns(self, x):
        g = self.g
        x = g.clip(x, -1, 2) + g.extras(3, 3 + self.width)
        if self.width >= 4:
            angles = [g.rope_angles([0.5], positions=g.coordinates(axis)) for axis in (1, 2)]
            x = g.rope(x, g.concat(angles), head_dim=self.width, interleaved=False, sections=2)
        both = g.concat([g.softcap(x, 3), g.clamp(g.scale(x, 2), 1), g.activation(x * x, "tanh")])
        return self.norm(g.split(both, [1, self.width])[1], self.width)

    def recurrent(self, x):
        g, width, taps, size = self.g, self.width, self.rng.randint(1, 4), self.rng.choice([1, 5, 16])
        x = g.conv(self.linear(g.unfold(x, taps), taps * width, width), self.w.vector(width, taps), self.bias(width))
        step, b, c = g.split(self.linear(x, width, width + 2 * size), [width, size, size])
        return self.delta_rule(g.scan(x, step, b, c, rates=self.w.vector(width, size), skip=self.w.vector(width)))

    def delta_rule(self, x):
        key_heads, heads = self.rng.choice([(1, 1), (2, 4)])
        keys, values = key_heads * self.rng.choice([3, 16]), heads * self.rng.choice([5, 32])
        widths = [keys, keys, values, heads, heads]
        parts = self.g.split(self.linear(x, self.width, sum(widths)), widths)
        decay = {"rates": self.w.vector(heads), "bias": self.w.vector(heads)}
        y = self.g.delta_rule(*parts, **decay, key_heads=key_heads, tiled=bool(self.maybe(True)), eps=1e-6)
        y = self.g.ssd(y, parts[3], *parts[:2], **decay, skip=decay["bias"], groups=key_heads)
        return self.linear(y, values, self.width)

    def layers(self, x, **sight):
        """Mostly one part, which keeps an input cheap. Attention is among them if it has settings."""
        kinds = [self.attention, self.attention, self.mlp, self.experts, self.by_head, self.columns]
        parts = self.rng.sample(kinds, self.rng.choice([1, 1, 1, 2]))
        if sight:
            parts = [lambda x: self.attention(x, **sight), *(part for part in parts[1:] if part != self.attention)]
        for part in parts:
            x = x + part(self.norm(x, self.width) if self.maybe(True) else x)
        return x

    def embed(self, indices, rows=CONTEXT):
        return self.g.embed(indices, self.w.matrix(rows, self.width))

    def tokens(self):
        return self.g.embed(self.g.tokens, self.table, factor=self.maybe(2))

    def finish(self, x):
        logits = self.g.linear(
            self.norm(x, self.width), self.w.matrix(VOCABULARY, self.width) if self.maybe(True) else self.table
        )
        return self.g.decoder(self.g.softcap(logits, 30) if self.maybe(True) else logits, CONTEXT)


def _plain(m):
    return m.finish(m.layers(m.tokens() + m.embed(m.g.positions) if m.maybe(True) else m.tokens()))


def _hybrid(m):
    x = m.tokens()
    x = x + m.recurrent(x)
    return m.finish(m.layers(x, restart_after=BOUNDARY) if m.maybe(True) else x)


def _infill(m):
    in_text, in_blank = m.g.infill_positions([BLANK])
    return m.finish(m.layers(m.tokens() + m.embed(in_blank), positions=in_text, prefix_before=OPENER))


def _prefixed(m):
    position, in_prefix = m.g.prefix_positions()
    return m.finish(m.layers(m.tokens() + m.embed(position) + m.embed(in_prefix, 2), prefix_of=LEADER))


def _encoded(m):
    states = m.g.features(m.width) if m.maybe(True) else m.tokens()
    states = m.layers(states, causal=False) if m.maybe(True) else states
    source = m.g.encoder(states, width=m.width, start_token=0)
    x = m.tokens()
    return m.finish(x + m.cross_attention(x, source))


def _multimodal(m):
    x = m.g.features(m.width)
    x = x + m.embed(m.g.coordinates(1)) if m.maybe(True) else x
    m.g.tower("tower", m.layers(x, causal=False) if m.maybe(True) else m.recurrent(x))
    graph, m.g = m.finish(m.tokens()), ir.Builder()
    x = m.tokens()
    seen = m.cross_attention(x, m.g.emit("source", [], width=m.width))
    variant = m.finish(x + seen * m.embed(m.g.emit("source_reached", []), 2))
    return ir.Graph({**graph.entries, "with images": variant.entries[ir.DECODER]}, CONTEXT)


def _pooled(m):
    g, m.is_pooled = m.g, True
    x = m.tokens() + m.embed(g.token_types(), 2)
    x = m.layers(x, causal=False) if m.maybe(True) else m.layers(m.recurrent(x) if m.maybe(True) else x)
    kinds = m.rng.sample(ir.POOLINGS, m.rng.choice([1, 1, 2]))
    y = m.linear(g.concat([g.pool(x, kind) for kind in kinds]), len(kinds) * m.width, width := m.rng.choice([1, 9]))
    return g.pooled(ir.SCORE if width == 1 else ir.EMBEDDING, y, CONTEXT)


def own_model(rng):
    model = _Model(rng)
    graph = rng.choice([*[_plain] * 7, _hybrid, _infill, _prefixed, _encoded, _multimodal, _pooled])(model)
    model.w.draft.metadata[ir.GRAPH_KEY] = ir.to_json(graph)
    return model.w.finished()
