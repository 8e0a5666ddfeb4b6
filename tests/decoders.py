"""A small decoder of Llama's kind with loud channels and a tied table, and text that it has written itself."""

import functools

import numpy as np
import onnx
import onnx.parser
import onnxruntime as ort

VOCABULARY, WIDTH, HIDDEN, LAYERS = 256, 128, 256, 2

NORM = """
    {y}2 = Pow({x}, two)  {y}m = ReduceMean<axes=[-1]>({y}2)  {y}e = Add({y}m, epsilon)  {y}r = Sqrt({y}e)
    {y}i = Div(one, {y}r)  {y}n = Mul({x}, {y}i)  {y} = Mul(gain_{y}, {y}n)"""
HEADS = "{x}s = Reshape({x}, split)  {x}h = Transpose<perm=[0,2,1,3]>({x}s)\n"
ROTARY = """
    {x}a = Slice({x}h, at0, at16, at3)  {x}b = Slice({x}h, at16, at32, at3)  {x}n = Neg({x}b)
    {x}c = Concat<axis=-1>({x}n, {x}a)  {x}d = Mul({x}h, cos)  {x}e = Mul({x}c, sin)  {x}r = Add({x}d, {x}e)"""
REPEAT = "{x}u = Unsqueeze(present_{x}, at2)  {x}x = Expand({x}u, groups)  {x}all = Reshape({x}x, merged)\n"
POSITIONS = """
    real = Cast<to=1>(position_ids)  column = Unsqueeze(real, at2)  angle = Mul(column, rates)
    angles = Concat<axis=-1>(angle, angle)  cos3 = Cos(angles)  sin3 = Sin(angles)
    cos = Unsqueeze(cos3, at1)  sin = Unsqueeze(sin3, at1)
    places = CumSum(attention_mask, axis)  keys = Unsqueeze(places, middle)  asking = Unsqueeze(position_ids, apart)
    next = Add(asking, at1)  earlier = LessOrEqual(keys, next)  kept = Cast<to=9>(attention_mask)
    kept4 = Unsqueeze(kept, middle)  visible = And(earlier, kept4)  mask = Where(visible, zero, lowest)"""
LENGTHS = """
    counts = ReduceSum<keepdims=0>(attention_mask, at1)  lasts = Sub(counts, at1)  last = Cast<to=6>(lasts)
    sizes = Shape(attention_mask)  length = Gather(sizes, axis)  total = Cast<to=6>(length)"""


def _attention(n, is_fused):
    q, k, v = f"q{n}", f"k{n}", f"v{n}"
    if is_fused:
        return f"""
        mixed{n}, present_{k}, present_{v} =
        com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2, do_rotary=1>(
            {q}, {k}, {v}, past_{k}, past_{v}, last, total, cosines, sines)"""
    text = "".join(HEADS.format(x=x) for x in (q, k, v)) + ROTARY.format(x=q) + ROTARY.format(x=k)
    text += f" present_{k} = Concat<axis=2>(past_{k}, {k}r)  present_{v} = Concat<axis=2>(past_{v}, {v}h)\n"
    return f"""{text}{REPEAT.format(x=k)}{REPEAT.format(x=v)}
        turned{n} = Transpose<perm=[0,1,3,2]>({k}all)  scores{n} = MatMul({q}r, turned{n})
        scaled{n} = Mul(scores{n}, scale)  masked{n} = Add(scaled{n}, mask)  p{n} = Softmax<axis=-1>(masked{n})
        heads{n} = MatMul(p{n}, {v}all)  tokens{n} = Transpose<perm=[0,2,1,3]>(heads{n})
        mixed{n} = Reshape(tokens{n}, joined)"""


def _normed(x, y, is_fused):
    return f" {y} = SimplifiedLayerNormalization<epsilon=1e-5>({x}, gain_{y})" if is_fused else NORM.format(x=x, y=y)


def _constants():
    random, rates = np.random.default_rng(0), 100.0 ** (-np.arange(16) / 16)
    loud = np.where(np.arange(WIDTH) % 32 == 5, 8.0, 1.0)
    table = random.normal(size=(VOCABULARY, WIDTH))
    found = {"table": table, "head": table.T, "gain_final": 0.3 * random.choice([-1, 1], WIDTH)}
    for n in range(LAYERS):
        found |= {f"gain_{name}{n}": random.uniform(0.7, 1.4, WIDTH) for name in ("a", "b")}
        sizes = {"q": (WIDTH, WIDTH), "k": (WIDTH, 64), "v": (WIDTH, 64), "o": (WIDTH, WIDTH)}
        sizes |= {"gate": (WIDTH, HIDDEN), "up": (WIDTH, HIDDEN), "down": (HIDDEN, WIDTH)}
        found |= {f"w{name}{n}": random.normal(size=size) / size[0] ** 0.5 for name, size in sizes.items()}
        found |= {f"w{name}{n}": found[f"w{name}{n}"] * loud[:, None] / 2 for name in ("q", "k", "v", "gate", "up")}
    found |= {
        "rates": rates,
        "cosines": np.cos(np.outer(range(512), rates)),
        "sines": np.sin(np.outer(range(512), rates)),
    }
    found |= {"two": 2, "one": 1, "zero": 0, "epsilon": 1e-5, "scale": 32**-0.5, "lowest": np.finfo(np.float32).min}
    sizes = {f"at{n}": [n] for n in (0, 1, 2, 3, 16, 32)} | {"axis": 1, "middle": [1, 2], "apart": [1, 3]}
    sizes |= {"split": [0, 0, -1, 32], "groups": [1, 1, 2, 1, 1], "merged": [0, 4, -1, 32], "joined": [0, 0, -1]}
    return {name: np.array(each, np.float32, order="C") for name, each in found.items()} | {
        name: np.array(each) for name, each in sizes.items()
    }


def decoder(is_fused=False, extra=""):
    """With `is_fused`, in ONNX Runtime's own ops. `extra` are more nodes, which may change 'h1' into 'changed'."""
    body = "[h0] h0 = Gather(table, input_ids)" + (LENGTHS if is_fused else POSITIONS)
    for n in range(LAYERS):
        h = "changed" if n == 1 and extra else f"h{n}"
        body += f"""{extra * (n == 1)} {_normed(h, f"a{n}", is_fused)}
        [q{n}] q{n} = MatMul(a{n}, wq{n})  k{n} = MatMul(a{n}, wk{n})  [v{n}] v{n} = MatMul(a{n}, wv{n})
        {_attention(n, is_fused)}  o{n} = MatMul(mixed{n}, wo{n})"""
        skip = f""" b{n}, "", "", half{n} =
        com.microsoft.SkipSimplifiedLayerNormalization<epsilon=1e-5>({h}, o{n}, gain_b{n})"""
        body += skip if is_fused else f" half{n} = Add({h}, o{n}) {_normed(f'half{n}', f'b{n}', False)}"
        body += f"""
        gate{n} = MatMul(b{n}, wgate{n})  open{n} = Sigmoid(gate{n})  swish{n} = Mul(gate{n}, open{n})
        up{n} = MatMul(b{n}, wup{n})  inner{n} = Mul(swish{n}, up{n})  [down{n}] down{n} = MatMul(inner{n}, wdown{n})
        h{n + 1} = Add(half{n}, down{n})"""
    body += _normed(f"h{LAYERS}", "final", is_fused) + " logits = MatMul(final, head)"
    parts = [f"{kind}{n}" for n in range(LAYERS) for kind in "kv"]
    inputs = "int64[B,S] input_ids, int64[B,T] attention_mask" + ", int64[B,S] position_ids" * (not is_fused)
    proto = onnx.parser.parse_model(f"""<ir_version: 8, opset_import: ["": 17{', "com.microsoft": 1' * is_fused}]>
        g ({inputs}, {", ".join(f"float[B,2,P,32] past_{part}" for part in parts)})
        => (float[B,S,{VOCABULARY}] logits, {", ".join(f"float[B,2,T,32] present_{part}" for part in parts)})
        {{ {body} }}""")
    read = {name for node in proto.graph.node for name in node.input}
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(x, n) for n, x in _constants().items() if n in read)
    return proto


class Loop:
    """Stock ONNX Runtime, with the cache carried from call to call."""

    def __init__(self, proto):
        self.session = ort.InferenceSession(proto.SerializeToString())
        self.inputs, self.cache = self.session.get_inputs(), None

    def __call__(self, ids, mask=None):
        past = [each for each in self.inputs if each.name.startswith("past")]
        cache = self.cache or [np.zeros((len(ids), each.shape[1], 0, each.shape[3]), np.float32) for each in past]
        mask = np.ones((len(ids), cache[0].shape[2] + ids.shape[1]), np.int64) if mask is None else mask
        feeds = {
            "input_ids": ids,
            "attention_mask": mask,
            "position_ids": (mask.cumsum(1) - 1).clip(0)[:, -ids.shape[1] :],
        }
        feeds |= {each.name: values for each, values in zip(past, cache, strict=True)}
        logits, *self.cache = self.session.run(None, {each.name: feeds[each.name] for each in self.inputs})
        return logits


@functools.cache
def written(rows=24, length=256, seed=0):
    random, loop = np.random.default_rng(seed), Loop(decoder())
    ids = random.integers(VOCABULARY, size=(rows, 1))
    while ids.shape[1] < length:
        ids = np.hstack([ids, (loop(ids[:, -1:]) + random.gumbel(size=(rows, 1, VOCABULARY))).argmax(2)])
    return ids


def tokenizer(size=VOCABULARY):
    from tokenizers import Tokenizer, models, pre_tokenizers

    made = Tokenizer(models.WordLevel({f"w{n}": n for n in range(size)}, "w0"))
    made.pre_tokenizer = pre_tokenizers.Whitespace()
    return made


def text(ids=None):
    return "\n".join(" ".join(f"w{n}" for n in row) for row in (written() if ids is None else ids))


def log_probabilities(proto, ids):
    loop, rows = Loop(proto), []
    for row in ids:
        loop.cache = None
        rows.append(np.concatenate([loop(part[None])[0] for part in np.array_split(row, 2)]))
    logits = np.array(rows, np.float64)
    return logits - np.log(np.exp(logits).sum(-1, keepdims=True))


def divergence(proto):
    """From the float model, on other text."""
    want, got = (log_probabilities(each, written(4, 256, 1)) for each in (decoder(), proto))
    return float((np.exp(want) * (want - got)).sum(-1).mean())
