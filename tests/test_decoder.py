"""A decoder with a cache generates the same tokens as an engine, from an empty cache on."""

import json

import numpy as np

from tests import support

LAYERS, HEADS, WIDTH = 2, 4, 16
CACHES = [f"{layer}.{part}" for layer in range(LAYERS) for part in ("key", "value")]
GENERATE = f"""
import json, sys
from pathlib import Path
import numpy as np
import pipeline
from pipeline.graph.execution import cpu

def generate(run):
    tokens, new = [], [5, 17, 42]
    caches = {{name: np.zeros((1, {HEADS}, 0, {WIDTH}), np.float32) for name in {CACHES}}}
    for _ in range(20):
        past = caches["0.key"].shape[2]
        positions = np.arange(past, past + len(new))[None]
        feeds = dict(ids=np.array([new]), mask=np.ones((1, past + len(new)), np.int64), positions=positions)
        outputs = run(feeds | {{"past." + name: cache for name, cache in caches.items()}})
        caches = {{name: np.array(outputs["present." + name]) for name in caches}}
        tokens += (new := [int(outputs["logits"][0, -1].argmax())])
    return tokens

with pipeline.open_engine(sys.argv[1]) as engine, cpu.open_file(Path("decoder.onnx")) as reference:
    print(json.dumps([generate(engine), generate(reference)]))
"""
LAYER = """
    h{n} = LayerNormalization(x{n}, gain)
    q{n} = MatMul(h{n}, wq{n})  k{n} = MatMul(h{n}, wk{n})  v{n} = MatMul(h{n}, wv{n})
    a{n}, "present.{n}.key", "present.{n}.value" = Attention<q_num_heads={heads}, kv_num_heads={heads}>(
        q{n}, k{n}, v{n}, visible, "past.{n}.key", "past.{n}.value")
    r{n} = Add(x{n}, a{n})  u{n} = MatMul(r{n}, wu{n})  g{n} = Gelu(u{n})  x{following} = Add(r{n}, g{n})"""


def save_decoder(path):
    """Saves a GPT-2 in the form of PyTorch's export at opset 23, whose mask follows from the positions."""
    size, cache = HEADS * WIDTH, f"float[1, {HEADS}, {{}}, {WIDTH}]"
    past = ", ".join(f'{cache.format("past")} "past.{name}"' for name in CACHES)
    present = ", ".join(f'{cache.format("total")} "present.{name}"' for name in CACHES)
    layers = "".join(LAYER.format(n=layer, following=layer + 1, heads=HEADS) for layer in range(LAYERS))
    text = f"""g (int64[1, tokens] ids, int64[1, total] mask, int64[1, tokens] positions, {past})
        => (float[1, tokens, 200] logits, {present}) {{
        words = Gather(vocabulary, ids)  places = Gather(table, positions)  x0 = Add(words, places)
        ranks = CumSum<exclusive=1>(mask, one)  keys = Unsqueeze(ranks, key_axes)
        queries = Unsqueeze(positions, query_axes)  visible = LessOrEqual(keys, queries)
        {layers}
        logits = MatMul(x{LAYERS}, head) }}"""
    weights = {f"w{kind}{layer}": (size, size) for kind in "qkvu" for layer in range(LAYERS)}
    weights |= {"vocabulary": (200, size), "table": (64, size), "head": (size, 200), "gain": np.ones(size, np.float32)}
    axes = {"one": np.array(1), "key_axes": np.array([1, 2]), "query_axes": np.array([1, 3])}
    support.save(path, text, opset=23, **weights, **axes)


def test_twenty_generated_tokens_are_those_of_the_file(cli, gpu_host, tmp_path):
    save_decoder(tmp_path / "decoder.onnx")
    profile = "model.profiles=[{dims:{tokens:[1,1,4],past:[0,7,24],total:past+tokens}}]"
    run = cli("model.onnx=decoder.onnx", profile, "precision=tf32", "stages=[parse,build,verify]", env=gpu_host).ok()
    assert {item["op"] for item in run["parse"]["lowered"]} == {"Attention"}
    generated = support.python("-c", GENERATE, run.folder, env=gpu_host)
    assert generated.code == 0, generated.err
    ours, theirs = json.loads(generated.out)
    assert ours == theirs
    assert len(set(ours)) > 5  # an untrained model that repeats one token would prove nothing
