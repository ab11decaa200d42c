"""Fits the coefficients of the float32 functions and writes codegen/tir/scalar/coefficients.py.

    python -m benchmarks.fit_polynomials > codegen/tir/scalar/coefficients.py && ruff format codegen/scalar

Each fit minimises the largest weighted error, by Lawson's reweighted least squares. Coefficients are rounded to
float32 one at a time, and the others fitted again, so that they make up for the rounding.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from sketchfuse.ir.types import Array

Function = Callable[[Array], Array]
POINTS = 2000
ROUNDS = 300
HALF_LOG_2 = 0.3468
"""A little more than ln(2) / 2, since the multiple of ln(2) is chosen in float32."""
QUARTER_PI = 0.7855

erf = np.vectorize(math.erf)


@dataclass(frozen=True)
class Fit:
    """`function(x)` is close to `head(x) + factor(x) * P(v) / Q(v)`, where v is x or its square."""

    name: str
    form: str
    function: Function
    low: float
    high: float
    degree: int
    factor: Function
    head: Function = np.zeros_like
    squared: bool = False
    denominator_degree: int = 0
    precision: type = np.float32


def power(exponent: int) -> Function:
    return lambda x: x**exponent


X, X2, X3 = power(1), power(2), power(3)
FITS = (
    Fit("EXP", "exp(x) = 1 + x P(x)", np.exp, -HALF_LOG_2, HALF_LOG_2, 4, X, np.ones_like),
    Fit("EXP_FAST", "exp(x) = 1 + x P(x)", np.exp, -HALF_LOG_2, HALF_LOG_2, 3, X, np.ones_like),
    Fit("EXP2", "2^x = 1 + x P(x)", np.exp2, -0.5, 0.5, 6, X, np.ones_like, precision=np.float64),
    Fit("EXPM1", "expm1(x) = x + x^2 P(x)", np.expm1, -HALF_LOG_2, HALF_LOG_2, 4, X2, X),
    Fit("LOG", "log1p(x) = x + x^2 P(x)", np.log1p, 0.5**0.5 - 1, 2**0.5 - 1, 7, X2, X),
    Fit("LOG_FAST", "log1p(x) = x + x^2 P(x)", np.log1p, 0.5**0.5 - 1, 2**0.5 - 1, 5, X2, X),
    Fit("ATANH", "atanh(x) = x P(x^2)", np.arctanh, 0, 0.1716, 4, X, squared=True, precision=np.float64),
    Fit("SIN", "sin(x) = x + x^3 P(x^2)", np.sin, 0, QUARTER_PI, 2, X3, X, squared=True),
    Fit("COS", "cos(x) = 1 + x^2 P(x^2)", np.cos, 0, QUARTER_PI, 3, X2, np.ones_like, squared=True),
    Fit("ASIN", "asin(x) = x + x^3 P(x^2)", np.arcsin, 0, 0.5, 4, X3, X, squared=True),
    Fit("ATAN", "atan(x) = x + x^3 P(x^2)", np.arctan, 0, 1, 7, X3, X, squared=True),
    Fit("SINH", "sinh(x) = x + x^3 P(x^2)", np.sinh, 0, 1, 2, X3, X, squared=True),
    Fit("ERF", "erf(x) = x P(x^2) / Q(x^2)", erf, 0, 3.875, 5, X, squared=True, denominator_degree=5),
    Fit("ERF_FAST", "erf(x) = x P(x^2) / Q(x^2)", erf, 0, 3.25, 3, X, squared=True, denominator_degree=3),
    Fit("TANH", "tanh(x) = x P(x^2) / Q(x^2)", np.tanh, 0, 8.75, 4, X, squared=True, denominator_degree=4),
    Fit("TANH_FAST", "tanh(x) = x P(x^2) / Q(x^2)", np.tanh, 0, 6.5, 2, X, squared=True, denominator_degree=3),
)


def solve(fit: Fit) -> tuple[list[float], list[float], float]:
    """P and Q, lowest power first, and the largest relative error in exact arithmetic."""
    x = fit.low + (fit.high - fit.low) * (1 - np.cos(np.pi * (np.arange(POINTS) + 0.5) / POINTS)) / 2
    exact, variable = fit.function(x), x * x if fit.squared else x
    wanted = (exact - fit.head(x)) / fit.factor(x)
    importance = np.abs(fit.factor(x) / exact)
    above = variable[:, None] ** np.arange(fit.degree + 1)
    below = variable[:, None] ** np.arange(1, fit.denominator_degree + 1)
    # P - wanted * (Q - 1) = wanted is linear in both; dividing by the last Q makes its residual the true error.
    columns = np.hstack([above, -wanted[:, None] * below])
    found = np.zeros(columns.shape[1])
    free = np.ones(len(found), bool)
    weights, denominator, error = np.ones(POINTS), np.ones(POINTS), np.ones(POINTS)
    for position in np.argsort([*range(above.shape[1]), *range(1, below.shape[1] + 1)], kind="stable"):
        for _ in range(ROUNDS):
            rows = np.sqrt(weights) * importance / denominator
            matrix = columns[:, free] * rows[:, None]
            scale = np.linalg.norm(matrix, axis=0)
            rest = (wanted - columns[:, ~free] @ found[~free]) * rows
            found[free] = np.linalg.lstsq(matrix / scale, rest)[0] / scale
            denominator = 1 + below @ found[fit.degree + 1 :]
            error = np.abs(above @ found[: fit.degree + 1] / denominator - wanted) * importance
            weights = np.maximum(weights * error / np.max(weights * error), 1e-12)
        found[position], free[position] = fit.precision(found[position]), False
    shortest = [float(str(fit.precision(each))) for each in found]
    return shortest[: fit.degree + 1], [1.0, *shortest[fit.degree + 1 :]], float(error.max())


def main() -> None:
    print('"""Minimax coefficients, lowest power first. Written by benchmarks/fit_polynomials.py; do not edit.\n')
    print('A quotient of polynomials is the end of its interval, then P, then Q.\n"""')
    for fit in FITS:
        numerator, denominator, error = solve(fit)
        print(f"\n# {fit.form} on [{fit.low:.4g}, {fit.high:.4g}], with a relative error of {error:.1e}.")
        if fit.denominator_degree:
            print(f"{fit.name} = ({fit.high}, {tuple(numerator)}, {tuple(denominator)})")
        else:
            print(f"{fit.name} = {tuple(numerator)}")


if __name__ == "__main__":
    main()
