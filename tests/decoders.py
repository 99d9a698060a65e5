"""Makes tiny generative models with random weights and a growing cache, as exporters write them.

Each function returns ONNX models. `t5` and `whisper` return an encoder and a decoder.
"""

import numpy as np
import onnx
from onnx import TensorProto as T
from onnx import helper, numpy_helper

VOCABULARY = 96
HEADS, WIDTH = 4, 16
HIDDEN = HEADS * WIDTH
POSITIONS = 64
MEL_BINS, FRAMES = 8, 24
LOWEST = float(np.finfo(np.float32).min)


class Graph:
    """Collects nodes. Numbers, lists and arrays among a node's inputs become constants."""

    def __init__(self, seed=0, parent=None):
        self.nodes, self.inputs, self.outputs, self.rng = [], [], [], np.random.default_rng(seed)
        self.constants, self.counts = (parent.constants, parent.counts) if parent else ([], {})

    def __call__(self, op, *inputs, results=1, **attributes):
        name = f"{op}_{self._count(op)}"
        outputs = [f"{name}_{index}" for index in range(results)]
        self.nodes.append(helper.make_node(op, [*map(self._name, inputs)], outputs, name, **attributes))
        return outputs[0] if results == 1 else outputs

    def _count(self, kind):
        self.counts[kind] = self.counts.get(kind, -1) + 1
        return self.counts[kind]

    def _name(self, operand):
        if isinstance(operand, str):
            return operand
        array = np.asarray(operand)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"constant_{self._count('constant')}"))
        return self.constants[-1].name

    def weights(self, *shape, scale=None):
        return self._name(self.rng.standard_normal(shape) * (scale or shape[0] ** -0.5))

    def input(self, name, shape, kind=T.FLOAT):
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name

    def output(self, name, value, shape):
        self.nodes.append(helper.make_node("Identity", [value], [name], f"{name}_Identity"))
        self.outputs.append(helper.make_tensor_value_info(name, T.FLOAT, shape))

    def model(self, opset=17):
        graph = helper.make_graph(self.nodes, "tiny", self.inputs, self.outputs, self.constants)
        domains = {node.domain for node in self.nodes} - {""}
        imports = [helper.make_opsetid("", opset), *(helper.make_opsetid(domain, 1) for domain in domains)]
        return helper.make_model(graph, opset_imports=imports, ir_version=10)

    def size(self, value, axis):
        return self("Gather", self("Shape", value), axis)

    def reshape_like(self, value, like, *sizes):
        """Reshapes to the first two sizes of `like` and then these, in the way of a traced `view`."""
        return self("Reshape", value, self("Concat", self("Slice", self("Shape", like), [0], [2]), sizes, axis=0))

    def heads(self, hidden, count=HEADS):
        projected = self("MatMul", hidden, self.weights(HIDDEN, count * WIDTH))
        return self("Transpose", self.reshape_like(projected, hidden, count, WIDTH), perm=[0, 2, 1, 3])

    def appended(self, name, new, count=HEADS):
        past = self.input(f"past_key_values.{name}", ["batch", count, "past", WIDTH])
        self.output(f"present.{name}", joined := self("Concat", past, new, axis=2), ["batch", count, "total", WIDTH])
        return joined

    def attend(self, hidden, query, key, value, bias=None, scale=WIDTH**-0.5):
        scores = self("Mul", self("MatMul", query, self("Transpose", key, perm=[0, 1, 3, 2])), scale)
        weights = self("Softmax", self("Add", scores, bias) if bias else scores, axis=-1)
        return self.project_heads(self("MatMul", weights, value), hidden)

    def project_heads(self, attended, hidden):
        joined = self.reshape_like(self("Transpose", attended, perm=[0, 2, 1, 3]), hidden, HIDDEN)
        return self("MatMul", joined, self.weights(HIDDEN, HIDDEN))

    def rms_norm(self, hidden):
        mean = self("ReduceMean", self("Pow", hidden, 2.0), axes=[-1])
        return self(
            "Mul", self("Div", hidden, self("Sqrt", self("Add", mean, 1e-6))), self.rng.uniform(0.5, 1.5, HIDDEN)
        )

    def layer_norm(self, hidden):
        return self("LayerNormalization", hidden, self.rng.uniform(0.5, 1.5, HIDDEN), self.weights(HIDDEN))

    def feed_forward(self, hidden, gated=False):
        inner = self("MatMul", hidden, self.weights(HIDDEN, 2 * HIDDEN))
        if gated:
            partner = self("MatMul", hidden, self.weights(HIDDEN, 2 * HIDDEN))
            inner = self("Mul", self("Mul", inner, self("Sigmoid", inner)), partner)
        return self("MatMul", inner if gated else self("Relu", inner), self.weights(2 * HIDDEN, HIDDEN))

    def places(self, past_name=None):
        """Returns the positions of the call's tokens, and how far each key is before each of them."""
        past = self.size(past_name, 2) if past_name else 0
        total = self("Add", past, self.size("input_ids", 1))
        positions = self("Range", past, total, 1)
        return positions, self("Sub", self("Unsqueeze", positions, [1]), self("Range", 0, total, 1))

    def causal(self, distances, window=None):
        hidden = self("Less", distances, 0)
        return self(
            "Where", self("Or", hidden, self("GreaterOrEqual", distances, window)) if window else hidden, LOWEST, 0.0
        )

    def padding(self, mask):
        return self("Mul", self("Sub", 1.0, self("Cast", self("Unsqueeze", mask, [1, 2]), to=T.FLOAT)), LOWEST)


def llama(layers=2, cached_heads=2, window=None, position_ids=True, attention_mask=True, vocabulary=VOCABULARY):
    """Has rotary positions, grouped heads and a gated feed-forward layer. `window` makes its attention slide."""
    g = Graph()
    hidden = g("Gather", g.weights(vocabulary, HIDDEN, scale=1), g.input("input_ids", ["batch", "tokens"], T.INT64))
    positions, distances = g.places("past_key_values.0.key")
    bias = g.causal(distances, window)
    if attention_mask:
        bias = g("Min", bias, g.padding(g.input("attention_mask", ["batch", "total"], T.INT64)))
    positions = (
        g.input("position_ids", ["batch", "tokens"], T.INT64) if position_ids else g("Unsqueeze", positions, [0])
    )
    frequencies = np.tile(100 ** -(np.arange(0, WIDTH, 2) / WIDTH), 2)
    angles = g("Mul", g("Cast", g("Unsqueeze", positions, [1, 3]), to=T.FLOAT), frequencies)
    cos, sin = g("Cos", angles), g("Sin", angles)

    def rotated(x):
        first, second = g("Slice", x, [0], [WIDTH // 2], [3]), g("Slice", x, [WIDTH // 2], [WIDTH], [3])
        return g("Add", g("Mul", x, cos), g("Mul", g("Concat", g("Neg", second), first, axis=3), sin))

    def repeated(x):
        copies = g("Expand", g("Unsqueeze", x, [2]), [1, 1, HEADS // cached_heads, 1, 1])
        return g("Reshape", copies, [0, HEADS, -1, WIDTH])

    for layer in range(layers):
        normed = g.rms_norm(hidden)
        key = g.appended(f"{layer}.key", rotated(g.heads(normed, cached_heads)), cached_heads)
        value = g.appended(f"{layer}.value", g.heads(normed, cached_heads), cached_heads)
        hidden = g("Add", hidden, g.attend(normed, rotated(g.heads(normed)), repeated(key), repeated(value), bias))
        hidden = g("Add", hidden, g.feed_forward(g.rms_norm(hidden), gated=True))
    g.output("logits", g("MatMul", g.rms_norm(hidden), g.weights(HIDDEN, vocabulary)), ["batch", "tokens", vocabulary])
    return g.model()


def gpt2(layers=2, slopes=False, vocabulary=VOCABULARY, fused=None, counted=False):
    """Has learned positions and tied embeddings. `slopes` adds a bias for each key's place, as BLOOM does.

    `fused` names an attention operator to use: ONNX's `Attention` or onnxruntime's `MultiHeadAttention`. With
    `counted`, positions are counted from the token ids, as in M2M100.
    """
    g = Graph(1)
    table = g.weights(vocabulary, HIDDEN, scale=0.2)
    positions, distances = g.places("past_key_values.0.key")
    hidden = g("Gather", table, g.input("input_ids", ["batch", "tokens"], T.INT64))
    if counted:
        is_token = g("Cast", g("Greater", "input_ids", -1), to=T.INT64)
        positions = g("Add", g("CumSum", is_token, 1), g.size("past_key_values.0.key", 2))
    hidden = g("Add", hidden, g("Gather", g.weights(POSITIONS, HIDDEN, scale=0.5), positions))
    mask = g.input("attention_mask", ["batch", "total"], T.INT64)
    bias = g("Min", g.causal(distances), g.padding(mask))
    if slopes:
        keys = g("Cast", g("Unsqueeze", g("CumSum", mask, 1), [1, 2]), to=T.FLOAT)
        bias = g("Add", bias, g("Mul", keys, 0.5 ** np.arange(1, HEADS + 1).reshape(-1, 1, 1)))
    for layer in range(layers):
        normed = g.layer_norm(hidden)
        key, value = (g.appended(f"{layer}.{kind}", g.heads(normed)) for kind in ("key", "value"))
        if fused == "Attention":
            attended = g.project_heads(g(fused, g.heads(normed), key, value, bias), normed)
        elif fused:
            query = g("MatMul", normed, g.weights(HIDDEN, HIDDEN))
            attended = g(fused, query, key, value, "", "", bias, num_heads=HEADS, domain="com.microsoft")
        else:
            attended = g.attend(normed, g.heads(normed), key, value, bias)
        hidden = g("Add", hidden, attended)
        hidden = g("Add", hidden, g.feed_forward(g.layer_norm(hidden)))
    g.output("logits", g("MatMul", g.layer_norm(hidden), g("Transpose", table)), ["batch", "tokens", vocabulary])
    return g.model(23 if fused == "Attention" else 17)


def t5(layers=1, vocabulary=VOCABULARY):
    """Has a text encoder and a learned bias by distance. The decoder projects the encoder's states in every call."""
    e = Graph(2)
    states = e("Gather", e.weights(vocabulary, HIDDEN, scale=1), e.input("input_ids", ["batch", "source"], T.INT64))
    padding = e.padding(e.input("attention_mask", ["batch", "source"], T.INT64))
    states = e("Add", states, e.attend(states, e.heads(states), e.heads(states), e.heads(states), padding))
    e.output("last_hidden_state", e.rms_norm(states), ["batch", "source", HIDDEN])

    g = Graph(3)
    hidden = g("Gather", g.weights(vocabulary, HIDDEN, scale=1), g.input("input_ids", ["batch", "tokens"], T.INT64))
    states = g.input("encoder_hidden_states", ["batch", "source", HIDDEN])
    padding = g.padding(g.input("encoder_attention_mask", ["batch", "source"], T.INT64))
    _, distances = g.places("past_key_values.0.decoder.key")
    buckets = g("Cast", g("Sqrt", g("Cast", g("Clip", distances, 0, 49), to=T.FLOAT)), to=T.INT64)
    bias = g("Add", g("Gather", g.weights(HEADS, 8, scale=1), buckets, axis=1), g.causal(distances))
    for layer in range(layers):
        normed = g.rms_norm(hidden)
        key, value = (g.appended(f"{layer}.decoder.{kind}", g.heads(normed)) for kind in ("key", "value"))
        hidden = g("Add", hidden, g.attend(normed, g.heads(normed), key, value, bias, scale=0.5))
        normed = g.rms_norm(hidden)
        hidden = g("Add", hidden, g.attend(normed, g.heads(normed), g.heads(states), g.heads(states), padding))
        hidden = g("Add", hidden, g.feed_forward(g.rms_norm(hidden)))
    g.output("logits", g("MatMul", g.rms_norm(hidden), g.weights(HIDDEN, vocabulary)), ["batch", "tokens", vocabulary])
    return e.model(), g.model()


def whisper(mel_bins=MEL_BINS, frames=FRAMES, vocabulary=VOCABULARY):
    """Has an audio encoder, and a merged decoder whose branch with a cache has no causal mask."""
    e = Graph(4)
    features = e.input("input_features", ["batch", mel_bins, frames])
    states = e("Conv", features, e.weights(HIDDEN, mel_bins, 3, scale=0.3), pads=[1, 1], strides=[2])
    e.output("last_hidden_state", e.layer_norm(e("Transpose", states, perm=[0, 2, 1])), ["batch", "source", HIDDEN])

    outer = Graph()
    outer.input("input_ids", ["batch", "tokens"], T.INT64)
    outer.input("encoder_hidden_states", ["batch", "source", HIDDEN])
    names = [f"0.{side}.{kind}" for side in ("decoder", "encoder") for kind in ("key", "value")]
    lengths = {"past_key_values": ("past", "past", "past_source", "past_source")}
    lengths["present"] = ("total", "total", "source", "source")
    pasts, presents = (
        {f"{prefix}.{name}": ["batch", HEADS, length, WIDTH] for name, length in zip(names, sizes, strict=True)}
        for prefix, sizes in lengths.items()
    )
    past = [outer.input(name, shape) for name, shape in pasts.items()]

    def branch(with_cache):
        g = Graph(5, outer)  # the same seed gives both branches the same weights
        table = g.weights(vocabulary, HIDDEN, scale=0.2)
        positions, distances = g.places(past[0] if with_cache else None)
        hidden = g(
            "Add", g("Gather", table, "input_ids"), g("Gather", g.weights(POSITIONS, HIDDEN, scale=0.5), positions)
        )
        normed = g.layer_norm(hidden)
        own, cross = [g.heads(normed), g.heads(normed)], [g.heads("encoder_hidden_states") for _ in range(2)]
        if with_cache:
            own, cross = [g("Concat", old, new, axis=2) for old, new in zip(past, own, strict=False)], past[2:]
        hidden = g("Add", hidden, g.attend(normed, g.heads(normed), *own, None if with_cache else g.causal(distances)))
        normed = g.layer_norm(hidden)
        hidden = g("Add", hidden, g.attend(normed, g.heads(normed), *cross))
        logits = g("MatMul", g.layer_norm(hidden), g("Transpose", table))
        for index, value in enumerate((logits, *own, *cross)):
            g.output(f"branch_{with_cache}_{index}", value, None)
        return helper.make_graph(g.nodes, f"branch_{with_cache}", [], g.outputs)

    switch = outer.input("use_cache_branch", [1], T.BOOL)
    results = outer("If", switch, results=5, then_branch=branch(True), else_branch=branch(False))
    for value, (name, shape) in zip(
        results, ({"logits": ["batch", "tokens", vocabulary]} | presents).items(), strict=True
    ):
        outer.output(name, value, shape)
    return e.model(), outer.model()


def genai(layers=2, window=-1, packed=False, vocabulary=VOCABULARY, width=WIDTH):
    """Has onnxruntime-genai's operators: GroupQueryAttention, MatMulNBits and the simplified normalizations."""
    g, ours = Graph(6), {"domain": "com.microsoft"}
    hidden = g("Gather", g.weights(vocabulary, HIDDEN, scale=1), g.input("input_ids", ["batch", "tokens"], T.INT64))
    mask = g.input("attention_mask", ["batch", "total"], T.INT64)
    lengths = [g("Cast", size, to=T.INT32) for size in (g("Sub", g("ReduceSum", mask, [1]), 1), g.size(mask, 1))]
    angles = np.arange(POSITIONS)[:, None] / 100 ** (np.arange(0, WIDTH, 2) / WIDTH)
    tables = [g._name(np.cos(angles)), g._name(np.sin(angles))]

    def product(x, outputs):
        levels = g.rng.integers(0, 256, (outputs, HIDDEN // 32, 16), dtype=np.uint8)
        scales = np.full(outputs * HIDDEN // 32, 0.03)
        return g("MatMulNBits", x, levels, scales, K=HIDDEN, N=outputs, bits=4, block_size=32, **ours)

    normed = g("SimplifiedLayerNormalization", hidden, np.ones(HIDDEN), axis=-1)
    for layer in range(layers):
        qkv = [product(normed, 2 * HIDDEN), "", ""] if packed else [product(normed, n * WIDTH) for n in (HEADS, 2, 2)]
        pasts = [g.input(f"past_key_values.{layer}.{kind}", ["batch", 2, "past", width]) for kind in ("key", "value")]
        options = {"num_heads": HEADS, "kv_num_heads": 2, "do_rotary": 1, "local_window_size": window}
        attended, *presents = g("GroupQueryAttention", *qkv, *pasts, *lengths, *tables, results=3, **options, **ours)
        for kind, present in zip(("key", "value"), presents, strict=True):
            g.output(f"present.{layer}.{kind}", present, ["batch", 2, "total", WIDTH])
        skip = [hidden, product(attended, HIDDEN), np.ones(HIDDEN)]
        normed, _, _, hidden = g("SkipSimplifiedLayerNormalization", *skip, results=4, **ours)
        g.nodes[-1].output[1:3] = ["", ""]
    g.output("logits", product(normed, vocabulary), ["batch", "tokens", vocabulary])
    return g.model(21)


def save(folder, models):
    """Writes a decoder, or an encoder and a decoder, and returns each part's path by its name."""
    parts = dict(zip(("encoder", "decoder"), models, strict=True)) if isinstance(models, tuple) else {"decoder": models}
    folder.mkdir(parents=True, exist_ok=True)
    for name, model in parts.items():
        onnx.save(model, folder / f"{name}.onnx")
    return {name: folder / f"{name}.onnx" for name in parts}
