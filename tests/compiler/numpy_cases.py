"""NumPy code that `jit` must take. Each case is a function of the arrays that its parameters name."""

import inspect

import ml_dtypes
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from sketchfuse.ir import ops

_random = np.random.default_rng(5)
_EDGES = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 8.0, 1000.0, 0.1, 1e30, -1e-30, np.inf, -np.inf, np.nan]

ARRAYS = {
    "x": _random.standard_normal((5, 7), np.float32),
    "y": _random.standard_normal((5, 7), np.float32),
    "v": _random.standard_normal(7, np.float32),
    "w": _random.standard_normal((7, 3), np.float32),
    "t": _random.standard_normal((2, 3, 5, 7), np.float32),
    "d": _random.standard_normal((5, 7)),
    "h": _random.standard_normal((5, 7)).astype(np.float16),
    "bf": _random.standard_normal((5, 7)).astype(ml_dtypes.bfloat16),
    "i": _random.integers(-9, 9, (5, 7), np.int32),
    "j": _random.integers(-3, 4, 7, np.int8),
    "u": _random.integers(0, 256, (5, 7), np.uint8),
    "big": np.array([0, 1, 2**63, 2**64 - 1, 5, 3, 2], np.uint64),
    "b": _random.random((5, 7)) < 0.5,
    "rows": np.array([4, -1, 0, 2]),
    "columns": np.array([6, 0, -7, 3], np.int32),
    "s": np.float32(1.5),
    "z": np.array(2.5),
    "empty": np.zeros((0, 7), np.float32),
    "e": np.array(_EDGES, np.float32)[:, None],
    "f": np.array(_EDGES, np.float32),
}
TABLE = _random.standard_normal((5, 3), np.float32)
FILTERS = _random.standard_normal((4, 3, 3, 3), np.float32)

_UNARY = """absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conjugate cosh deg2rad degrees exp exp2
    expm1 fabs floor isfinite isinf isnan log log10 log1p log2 logical_not negative positive rad2deg radians reciprocal
    rint sign signbit sinh sqrt square tanh trunc"""
_BINARY = """add arctan2 copysign divide equal floor_divide fmax fmin fmod greater greater_equal heaviside hypot less
    less_equal logaddexp logaddexp2 logical_and logical_or logical_xor maximum minimum multiply not_equal power
    remainder subtract"""


def _each(names, *operands):
    return {name: getattr(np, name)(*operands) for name in names.split()}


def assigning(x, v):
    out = np.zeros_like(x)
    out[1:-1, 1:-1] = x[2:, 1:-1] + x[:-2, 1:-1]
    out[0] = v
    out[::2, ::-3] += 2
    out[-1, -1] = 9
    out.T[3] *= -1
    return out


def views_see_changes(x):
    whole = x * 2
    row, corner, kept = whole[1], whole[:2, None, :3], whole[2, 2]
    row += 1
    whole *= 3
    np.flip(corner, 0)[0] = 0
    return whole, row, corner, kept


def overlapping(v):
    out = v.copy()
    out[1:] += out[:-1]
    return out


def masking(x, v):
    out = x.copy()
    out[out < 0] = 0
    out[x[:, 0] > 0] = v
    np.add(out, 1, out=out, where=x > 0.5)
    np.copyto(out, v, where=x < -1)
    return out


def scattering(t, rows, columns):
    out, counts = t.copy(), np.zeros(7, np.int32, like=t)
    out[1, :, rows, columns] = t[0, :, 0, :4].T
    out[:, 1:, [0, 0, 3]] += 1
    out[np.array([False, True])] *= 2
    np.add.at(counts, columns, 1)
    np.maximum.at(out[0, 0], (rows[:, None], columns), t[1, 1, :4, :4])
    return out, counts


def scalars_are_not_changed(x):
    total = before = x.sum()
    total += 1
    return total, before


CASES = {
    "ufuncs": [
        lambda f: _each(_UNARY, f),
        lambda e, f: _each(_BINARY, e, f),
        lambda x: _each("sin cos tan", x),
        lambda d: (np.floor(np.log2(2.0 ** np.rint(d * 9))), np.ceil(np.log10(10.0 ** np.rint(abs(d) * 5)))),
        lambda i, j: (i // j, i % j, np.fmod(i, j), divmod(i, 4), i & j, i | j, i ^ j, ~i, i << 2, i >> 1, i**2, -j),
        lambda b: (b + b[0], b * b[0], ~b, abs(b), np.maximum(b, b[1]), b < b[0], b ^ True),
        lambda x, v: (np.subtract.outer(v, x), np.add.reduce(x), np.maximum.reduce(x, 1), np.add.accumulate(x)),
        lambda x: (x**2, x**0.5, x**-1, 2**x, x**3, np.float_power(abs(x), 1.5)),
    ],
    "promotion": [
        lambda x, d, i, u: (x + d, x * i, i / 2, u + 200, u * 1.5, u + i, x * 2, x * np.float64(2), x + np.int8(1)),
        lambda h, j, x, b: (h * 2.5, h + j, h * x, b + 1, b * 1.0, np.sqrt(j), np.exp(b), np.add(j, j, dtype="f4")),
        lambda bf, x: (bf + bf, bf * x, bf.astype(np.float32), np.maximum(bf, bf[0])),
        lambda x, s, z: (x * s, x * z, s + 1, z + 1, s * z),
        lambda u, big, j: (u < 300, u > -1, u <= -1, u == 256, big > j, j >= big, big == j),
        lambda u, j, b, h: (u.sum(), j.prod(), b.sum(0), j.mean(), b.mean(), h.mean(1), j.cumsum(), u.var(), b.max(0)),
        lambda x, i, b, u: (np.where(b, x, 0), np.where(b, i, 0.5), np.where(i, 1, 2), np.where(b, u, -1)),
        lambda x, i, u: (np.clip(x, -1, 0.5), i.clip(0), np.clip(u, -5, 300), np.clip(i, None, 2.5), x.astype(int)),
        lambda x, i: (np.concatenate([x, i]), np.dot(x, 2.0), x @ i.T, np.result_type(x, 1.0), x.astype(bool)),
    ],
    "reductions": [
        lambda t: (t.sum(), t.sum((0, -1)), t.max(1, keepdims=True), t.min((1, 2)), t.mean(-1), t.prod(0), t.sum(())),
        lambda t: (t.var(2), t.std(-1, ddof=1), np.ptp(t, 0), t.argmax(), t.argmin(2), t.argmax(1, keepdims=True)),
        lambda x, b: (b.any(), b.all(0), x.all(), np.count_nonzero(b, 1), x.sum(1, where=b), x.mean(where=b)),
        lambda x, b, empty: (x.max(0, where=b, initial=-5), empty.sum(0), empty.max(0, initial=1), x.cumsum(1)),
        lambda e, f: [g(e / f, 1) for g in (np.nanmax, np.nanmin)] + [np.nan_to_num(f), np.isclose(e, f)],
        lambda x: [g(np.log(x), 0) for g in (np.nansum, np.nanmean, np.nanvar, np.nanprod)],
        lambda e, f: [g(e / f, 1, out=np.zeros_like(f)) for g in (np.nanmax, np.nanmin)],
        lambda x: [g(np.log(x), 0, ddof=2, keepdims=True) for g in (np.nanvar, np.nanstd)],
        lambda x, v: (np.linalg.norm(x), np.linalg.norm(x, 1), np.linalg.norm(x, axis=1), np.linalg.norm(v, 3)),
        lambda x, v: (np.linalg.norm(x, np.inf, keepdims=True), np.average(x, 1, abs(v)), np.linalg.norm(v, 0)),
        lambda x, i, f: (np.sort(x, 0), np.sort(f), i.argsort(kind="stable"), np.sort(i, None), np.median(f)),
        lambda t, i: (np.median(t, (1, 0), keepdims=True), np.median(t, -1), np.median(i)),
    ],
    "products": [
        lambda x, w, v, t: (x @ w, x @ v, v @ w, v @ v, t @ w, t @ t.mT, np.dot(t, w), x.dot(v), np.inner(x, t)),
        lambda x, v, t: (np.outer(v, x), np.vdot(x, x), np.vecdot(t, v), np.tensordot(t, x), np.tensordot(v, v, 0)),
        lambda x, w, t: (np.einsum("ij,jk", x, w), np.einsum("...ij,ij->...", t, x), np.einsum("ii", x[:, :5])),
        lambda x, w, v: (np.einsum("ij,lk,jk,l->i", x, w, w, v, optimize=True), np.tensordot(x, w, ([1], [0]))),
        lambda b, i, w: (b @ b.T, i @ i.T, np.cross(w, w[::-1]), np.trace(w), TABLE @ w.T),
        lambda t, v, h, b: (t @ v, v[:5] @ t, h @ h[0], b[0] @ b.T, TABLE @ v[:3], v[:5] @ TABLE),
        lambda v, w: [g(v, w[:4, 0], mode) for g in (np.convolve, np.correlate) for mode in ("full", "same", "valid")],
        lambda v, w: [g(w[:4, 0], v, "same") for g in (np.convolve, np.correlate)],
        lambda t: ops.Relu()(ops.Conv2d(pad=1, stride=[2, 1])(t, FILTERS)) + ops.Maximum()(t, 0).mean(),
    ],
    "indexing": [
        lambda t: (t[1], t[-1, 2], t[..., 3], t[:, None, ::2], t[1, 2, 3, 4], t[::-1, :, -2::-2], t[:, 5:], t[()]),
        lambda t, rows, columns: (t[:, :, rows], t[..., rows, columns], t[0, :, rows], t[[0, 1], :, [[1], [2]]]),
        lambda t, rows: (t[:, [0], ..., [1]], t[:, None, 1, rows], t[:, [True, False, True]], t[..., rows[0]]),
        lambda t, rows: (t[:, [0], ..., [1], :], t[:, :, np.array([[0, 1], [2, 4]]), 1:3], t[[]]),
        lambda x, rows, j: (np.take(x, rows, 1), x.take([30, -2]), np.take(x, j * 4, 0, mode="wrap")),
        lambda x, j: (np.take(x, j * 4, 1, mode="clip"), np.take_along_axis(x, x.argmax(1, keepdims=True), 1)),
        lambda rows: np.asarray(TABLE, like=rows)[rows],
        lambda x, v, t: (np.diag(x, 1), np.diag(v, -2), t.diagonal(-1, 3, 1), np.tril(x, 1), np.triu(t), list(v)),
        lambda x, t: (sliding_window_view(x, (2, 3)).max((2, 3)), sliding_window_view(t, 4, -1)[..., ::2, :]),
        lambda x, w: np.fromfunction(lambda i, j, k: abs(x[i, k] - w[k, j]), (5, 3, 7), dtype=int, like=x).sum(2),
        lambda x: np.fromfunction(lambda i, j: x[4 - i, i + j] * j + x[i - 1, j // 2], (5, 3), dtype=int, like=x),
    ],
    "shapes": [
        lambda t: (t.reshape(6, -1), t.reshape((7, 30), order="F"), t.ravel(), t.T.flatten(), t.transpose(1, 0, 3, 2)),
        lambda t: (t.swapaxes(0, 2), np.moveaxis(t, (0, 1), (-1, 1)), t[:1].squeeze(), np.expand_dims(t, (0, -1))),
        lambda x, v, s: (np.broadcast_to(v, (2, 7)), np.broadcast_arrays(x, v), np.atleast_3d(x, v, s), np.rot90(x, 3)),
        lambda x, y, v: (np.stack([x, y], -1), np.hstack([v, 1]), np.vstack([x, v]), np.dstack([x, y])),
        lambda x, v: (np.append(x, v), np.concatenate([x, x], None), np.meshgrid(v, x[0, :2])),
        lambda x, v: (np.column_stack([v, x.T]), np.split(x, [2, 3], 1), np.array_split(v, 3), np.fliplr(x)),
        lambda x: (np.hsplit(x, indices_or_sections=[2]), np.vsplit(x, indices_or_sections=5)),
        lambda x, v: (np.tile(v, (2, 2)), x.repeat(2, 0), np.repeat(v, [0, 1, 2, 0, 0, 3, 1])),
        lambda x: (np.roll(x, 2), np.roll(x, (1, -9), (0, 1)), np.diff(x, 2), np.diff(x, 1, 0, 0), np.gradient(x, 0.5)),
        lambda x: [np.pad(x, ((1, 2), (9, 0)), mode) for mode in ("constant", "edge", "reflect", "wrap", "symmetric")],
        lambda x, s: (np.pad(x, 1, constant_values=s), np.pad(x, (1, 2), constant_values=((1, 2), (3, 4)))),
        lambda x, s: (np.full_like(x, s, shape=3), np.ones(2, like=x), np.array([[s, 1], [2, s]], like=x), TABLE, 3),
        lambda x: (np.round(x, 1), np.polyval([1, 2, 3], x), np.sinc(x), np.select([x > 1, x < 0], [x, -x], 7)),
    ],
    "changes": [assigning, views_see_changes, overlapping, masking, scattering, scalars_are_not_changed],
}  # fmt: skip


def together(cases):
    """One function for many cases, since compiling has a cost of its own."""
    parameters = [list(inspect.signature(case).parameters) for case in cases]
    arrays = {name: ARRAYS[name] for names in parameters for name in names}

    def function(**given):
        return [case(*map(given.get, names)) for case, names in zip(cases, parameters, strict=True)]

    return function, arrays


def differences(actual, wanted, place="result", tolerance=1.0):
    """A line for each part whose kind, type, shape or values are not NumPy's."""
    if type(actual) is not type(wanted):
        return [f"{place} is a {type(actual).__name__}, not a {type(wanted).__name__}"]
    if isinstance(wanted, tuple | list | dict):
        keys = wanted if isinstance(wanted, dict) else range(len(wanted))
        if len(actual) != len(wanted):
            return [f"{place} has {len(actual)} items, not {len(wanted)}"]
        return [line for key in keys for line in differences(actual[key], wanted[key], f"{place}[{key!r}]", tolerance)]
    if not isinstance(wanted, np.ndarray | np.generic):
        return [] if actual == wanted else [f"{place} is {actual}, not {wanted}"]
    if (actual.dtype, actual.shape) != (wanted.dtype, wanted.shape):
        return [f"{place} is {actual.dtype}{actual.shape}, not {wanted.dtype}{wanted.shape}"]
    if wanted.dtype.kind in "biu":
        agree = actual == wanted
    else:
        # A few roundings, of the result or of terms near 1 that cancel.
        error = tolerance * 16 * float(ml_dtypes.finfo(wanted.dtype).eps) / (8 if wanted.itemsize == 2 else 1)
        agree = np.isclose(actual.astype(float), wanted.astype(float), error, error, equal_nan=True)
    if np.all(agree):
        return []
    first = tuple(np.argwhere(~np.asarray(agree))[0])
    return [f"{place}{list(map(int, first))} is {actual[first]}, not {wanted[first]}"]
