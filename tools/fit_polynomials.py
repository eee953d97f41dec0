"""Fits the polynomials of csrc/math/polynomials.h and prints them, lowest power first.

Each is a weighted minimax fit, found by Lawson's reweighted least squares in 100 digits.
"""

from collections.abc import Callable

import mpmath as mp

mp.mp.dps = 100
Function = Callable[[mp.mpf], mp.mpf]


def fit(
    f: Function, low: float, high: float, terms: tuple[int, int], weight: Function, rounds: int
) -> tuple[list[mp.mpf], list[mp.mpf], mp.mpf]:
    """A numerator's and a denominator's coefficients, and the largest weighted error.

    The denominator's first coefficient is 1, so with one term the fit is a polynomial.
    """
    above, below = terms
    count = 4 * (above + below) + 16
    points = [low + (high - low) * (1 + mp.cospi((i + 0.5) / count)) / 2 for i in range(count)]
    values, weights = [f(x) for x in points], [weight(x) for x in points]
    rows = [
        [x**k for k in range(above)] + [-y * x**k for k in range(1, below)]
        for x, y in zip(points, values, strict=True)
    ]
    emphasis, divisors = [mp.mpf(1)] * count, [mp.mpf(1)] * count
    for turn in range(rounds):
        scales = mp.diag(
            [e * (w / d) ** 2 for e, w, d in zip(emphasis, weights, divisors, strict=True)]
        )
        weighted = mp.matrix(rows).T * scales
        solution = list(mp.lu_solve(weighted * mp.matrix(rows), weighted * mp.matrix(values)))
        numerator, denominator = solution[:above], [mp.mpf(1), *solution[above:]]
        divisors = [mp.polyval(denominator[::-1], x) for x in points]
        errors = [
            w * abs(mp.polyval(numerator[::-1], x) / d - y)
            for x, y, w, d in zip(points, values, weights, divisors, strict=True)
        ]
        if below == 1 or turn > 1:  # The divisors have settled.
            emphasis = [e * error / max(errors) for e, error in zip(emphasis, errors, strict=True)]
    return numerator, denominator, max(errors)


def exp2_quotient(r: mp.mpf) -> mp.mpf:
    return mp.expm1(r * mp.ln2) / r if r else mp.ln2


def log1p_quotient(x: mp.mpf) -> mp.mpf:
    return mp.log1p(x) / x


def sin_quotient(square: mp.mpf) -> mp.mpf:
    return mp.sinpi(mp.sqrt(square)) / mp.sqrt(square)


def double_cosine(square: mp.mpf) -> mp.mpf:
    return 2 * mp.cospi(mp.sqrt(square))


def tanh_quotient(square: mp.mpf) -> mp.mpf:
    return mp.tanh(mp.sqrt(square) * mp.ln2 / 2) / mp.sqrt(square)


def tail_ratio(a: mp.mpf) -> mp.mpf:
    return mp.ncdf(-a) * mp.exp(a**2 / 2)


def tail_weight(a: mp.mpf) -> mp.mpf:
    """Relative error, eased where rounding the input already moves the result as much."""
    return 1 / (tail_ratio(a) * (1 + a**2 / 4))


#: The function, its range, the weight, and the terms for float32 and, if it needs them, float64.
FITS = {
    "exp2": (exp2_quotient, -0.5, 0.5, lambda r: abs(r) / 2**r, (5, 1), (11, 1)),
    "exp2m1": (exp2_quotient, -0.5, 0.5, lambda r: 1 / exp2_quotient(r), (6, 1), (11, 1)),
    "log1p": (log1p_quotient, 0, 1, lambda x: 1 / log1p_quotient(x), (3, 4), (7, 7)),
    "sin_pi": (sin_quotient, 0, 0.25, lambda s: 1 / sin_quotient(s), (5, 1), (9, 1)),
    "double_cos_pi": (double_cosine, 0, 0.25, lambda s: 0.5, (5, 1), (9, 1)),
    "normal_tail": (tail_ratio, 0, 40, tail_weight, (5, 6), (10, 11)),
    "tanh": (tanh_quotient, 0, 3.0625, lambda s: 1 / tanh_quotient(s), (5, 1)),
}


def main() -> None:
    for name, (f, low, high, weight, *lengths) in FITS.items():
        precisions = [(23, 9, 30), (52, 17, 12)]
        for terms, (bits, digits, rounds) in zip(lengths, precisions, strict=False):
            *polynomials, error = fit(f, mp.mpf(low), mp.mpf(high), terms, weight, rounds)
            print(f"{name}, error {float(error * 2**bits):.2f} * 2**-{bits}:")
            for coefficients in polynomials[: 1 + (terms[1] > 1)]:
                print("   ", ", ".join(f"{float(c):.{digits}g}" for c in coefficients))


if __name__ == "__main__":
    main()
