import numpy as np
import pytest
from graphs import graph, ints, normal

from trtforge.compiler.build.engine import build_safely
from trtforge.compiler.build.one_token import MANY_KEYS, sum_products, unfuse_attention
from trtforge.compiler.graph import edit, files
from trtforge.compiler.graph.editor import edited
from trtforge.compiler.graph.session import Session
from trtforge.compiler.precision.sixteen_bit import to_half
from trtforge.core.records.hardware import BuildSettings, Target
from trtforge.runtime.drivers.loop.record import BACK, SLOTS
from trtforge.runtime.tensorrt import library


def step(width):
    """Joined layers of both kinds, a gated pair, a layer that is cut in three, and a head."""
    sizes = {"wq": 2, "wk": 1, "wv": 1, "wg": 2, "wu": 2, "wt": 3, "wr": 1, "wh": 1}
    weights = {
        name: normal(width, times * width, seed=seed, scale=width**-0.5)
        for seed, (name, times) in enumerate(sizes.items())
    }
    weights |= {"wv": weights["wv"].T, "bias": normal(width), "wide": normal(3 * width)}
    model = graph(
        f"""(float[n, {width}] x, int64[n] slots, int64[1] back)
            => (float[n, k] attended, float[n, k] gated, float[n, k] y, float[1, k] logits) {{
            x1 = Tanh(x)
            q = MatMul(x1, wq)
            k = Gemm(x1, wk, bias)
            v = Gemm<transB=1>(x1, wv, bias)
            attended = Concat<axis=1>(k, q, v)
            x2 = Sin(x)
            g = MatMul(x2, wg)
            s = Sigmoid(g)
            u = MatMul(x2, wu)
            gated = Mul(s, u)
            x3 = Cos(x)
            t = Gemm(x3, wt, wide)
            a, b, c = Split<axis=1, num_outputs=3>(t)
            normed = Sum(a, b, c)
            r = MatMul(normed, wr)
            y = Add(normed, r)
            last = Gather(y, back)
            logits = MatMul(last, wh)
        }}""",
        **weights,
    )
    edit.rename(model.graph, {"slots": SLOTS, "back": BACK})
    return model


@pytest.mark.parametrize("tokens", [1, 3])
def test_sums_of_products_give_what_the_matmuls_do(tokens):
    model = step(8)
    changed = edited(model, sum_products)
    feed = {"x": normal(tokens, 8), SLOTS: np.arange(tokens), BACK: ints(0)}
    expected, found = Session(model)(feed), Session(changed)(feed)
    assert [node.op_type for node in changed.graph.node].count("ReduceSum") == 4
    for name, values in expected.items():
        np.testing.assert_allclose(found[name], values, atol=1e-5)


def test_an_engine_for_a_prompt_and_a_step_holds_its_weights_once(tmp_path):
    width = 768
    lowered = to_half(step(width), "fp16", ())
    weights = sum(len(tensor.raw_data) for tensor in lowered.graph.initializer)
    prompt, token = (
        {"x": ((n, width),) * 3, SLOTS: ((n,),) * 3, BACK: ((1,),) * 3} for n in (64, 1)
    )
    settings = BuildSettings(target=Target(runtime=library.installed("tensorrt-rtx")))
    file = files.save(edited(lowered, sum_products), tmp_path)
    build_safely(file, prompt, settings, True, tmp_path / "engine", token)
    assert weights < (tmp_path / "engine").stat().st_size < 1.15 * weights


@pytest.mark.parametrize(
    ("tokens", "keys", "rows"), [(1, MANY_KEYS, 4), (1, MANY_KEYS - 1, 0), (2, MANY_KEYS, 0)]
)
def test_only_one_tokens_attention_over_many_keys_is_unfused(tokens, keys, rows):
    model = graph(
        """(float[r, k] scores, float[k, 2] values, int64[n] slots) => (float[r, 2] y) {
            weights = Softmax(scores)
            y = MatMul(weights, values)
        }"""
    )
    edit.rename(model.graph, {"slots": SLOTS})
    feed = {"scores": normal(4, keys), "values": normal(keys, 2), SLOTS: np.arange(tokens)}
    assert Session(edited(model, unfuse_attention))(feed)["unfused/y_node"].shape == (rows, keys)
