"""A small decoder in the manner of Llama's exports, and ONNX Runtime carrying its cache from run to run."""

import numpy as np
from onnx_models import expected, parse, random

STATE = "present.*=past.*"
DIMS = {"batch": 1, "past": "0..40", "new": "1..9", "total": "past+new"}
VOCABULARY, HEADS, SHARED, DEPTH = 203, 4, 2, 32
WIDTH = HEADS * DEPTH


def _layer(at):
    def rotated(name):
        return f"""{name}a, {name}b = Split <axis = 3, num_outputs = 2> ({name})  {name}n = Neg({name}b)
            {name}t = Concat <axis = 3> ({name}n, {name}a)  {name}c = Mul({name}, cos)  {name}s = Mul({name}t, sin)
            {name}r = Add({name}c, {name}s)"""

    def projected(name):
        return f"""{name}p = MatMul(n{at}, {name}w)  {name}h = Reshape({name}p, by_head)
            {name} = Transpose <perm = [0, 2, 1, 3]> ({name}h)"""

    return f"""n{at} = RMSNormalization(x{at}, gain)
        {projected(f"q{at}")}  {projected(f"k{at}")}  {projected(f"v{at}")}  {rotated(f"q{at}")}  {rotated(f"k{at}")}
        "present.{at}.key" = Concat <axis = 2> ("past.{at}.key", k{at}r)
        "present.{at}.value" = Concat <axis = -2> ("past.{at}.value", v{at})
        a{at} = Attention(q{at}r, "present.{at}.key", "present.{at}.value", visible)
        t{at} = Transpose <perm = [0, 2, 1, 3]> (a{at})  m{at} = Reshape(t{at}, merged)  o{at} = MatMul(m{at}, o{at}w)
        h{at} = Add(x{at}, o{at})  hn{at} = RMSNormalization(h{at}, gain)
        g{at} = MatMul(hn{at}, g{at}w)  u{at} = MatMul(hn{at}, u{at}w)  s{at} = Sigmoid(g{at})
        sg{at} = Mul(s{at}, g{at})  p{at} = Mul(sg{at}, u{at})  d{at} = MatMul(p{at}, d{at}w)
        x{at + 1} = Add(h{at}, d{at})"""


def decoder(layers=2):
    """Its embedding table is also the weights of its last product."""
    cache = [f"{at}.{kind}" for at in range(layers) for kind in ("key", "value")]
    pasts = ", ".join(f'float[batch, {SHARED}, past, {DEPTH}] "past.{name}"' for name in cache)
    presents = ", ".join(f'"present.{name}"' for name in cache)
    text = f"""decoder (int64[batch, new] tokens, {pasts}, int64[batch, total] mask, int64[batch, new] places)
        => ({presents}, logits)
        <int64[4] by_head = {{0, 0, -1, {DEPTH}}}, int64[3] merged = {{0, 0, -1}}, int64[1] heads = {{1}},
         int64[2] keys = {{1, 2}}, int64[2] queries = {{1, 3}}, int64 zero = {{0}}, int64 one = {{1}}> {{
        x0 = Gather(table, tokens)
        angle = Gather(angles, places)  spread = Unsqueeze(angle, heads)  cos = Cos(spread)  sin = Sin(spread)
        extents = Shape(mask)  total = Gather(extents, one)  key_places = Range(zero, total, one)
        query_places = Unsqueeze(places, queries)  is_earlier = LessOrEqual(key_places, query_places)
        flags = Cast <to = 9> (mask)  is_real = Unsqueeze(flags, keys)  visible = And(is_earlier, is_real)
        {" ".join(map(_layer, range(layers)))}
        last = RMSNormalization(x{layers}, gain)  head = Transpose(table)  logits = MatMul(last, head) }}"""
    narrow, hidden = SHARED * DEPTH, 160
    shapes = {"q": WIDTH, "k": narrow, "v": narrow, "o": WIDTH, "g": hidden, "u": hidden}
    shapes = {**{name: (WIDTH, columns) for name, columns in shapes.items()}, "d": (hidden, WIDTH)}
    weights = {
        f"{name}{at}w": random(*shape, seed=10 * at + number) / np.float32(shape[0] ** 0.5)
        for at in range(layers)
        for number, (name, shape) in enumerate(shapes.items())
    }
    angles = np.float32(np.arange(64)[:, None] * np.tile(100 ** -np.linspace(0, 1, DEPTH // 2), 2))
    table, gain = random(VOCABULARY, WIDTH) / 4, 1 + random(WIDTH) / 10
    return parse(text, opset=23, table=table, gain=gain, angles=angles, **weights)


class Oracle:
    """Passes the cache in and out, as a caller of ONNX Runtime does."""

    def __init__(self, model, batch=1):
        self.model, self.batch, self.generator = model, batch, np.random.default_rng(0)
        names = (each.name for each in model.graph.input if each.name.startswith("past."))
        self.cache = {name: np.zeros((batch, SHARED, 0, DEPTH), np.float32) for name in names}

    @property
    def length(self):
        return next(iter(self.cache.values())).shape[2]

    def inputs(self, count):
        """Of a run on some more tokens."""
        return {
            "tokens": self.generator.integers(0, VOCABULARY, (self.batch, count)),
            "mask": np.ones((self.batch, self.length + count), np.int64),
            "places": np.tile(np.arange(self.length, self.length + count), (self.batch, 1)),
        }

    def run(self, inputs):
        outputs = expected(self.model, inputs | self.cache)
        self.cache = {name: outputs[name.replace("past", "present")] for name in self.cache}
        return {"logits": outputs["logits"]}

    def keep(self, length):
        self.cache = {name: array[:, :, :length].copy() for name, array in self.cache.items()}
