"""NIST's 27 non-linear regression problems."""

import json
from pathlib import Path

import numpy as np
from jax.numpy import arctan, cos, exp, pi, sin


def _chwirut(b, x):
    return exp(-b[0] * x) / (b[1] + b[2] * x)


def _lanczos(b, x):
    return sum(b[i] * exp(-b[i + 1] * x) for i in (0, 2, 4))


def _gauss(b, x):
    peaks = (b[i] * exp(-(((x - b[i + 1]) / b[i + 2]) ** 2)) for i in (2, 5))
    return b[0] * exp(-b[1] * x) + sum(peaks)


def _rational(b, x):
    degree = len(b) // 2
    above = sum(b[i] * x**i for i in range(degree + 1))
    return above / (1 + sum(b[degree + i] * x**i for i in range(1, degree + 1)))


def _enso(b, x):
    waves = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(c * cos(2 * pi * x / t) + s * sin(2 * pi * x / t) for t, c, s in waves)


MODELS = {
    **dict.fromkeys(["Misra1a", "BoxBOD"], lambda b, x: b[0] * (1 - exp(-b[1] * x))),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], _chwirut),
    **dict.fromkeys(["Lanczos1", "Lanczos2", "Lanczos3"], _lanczos),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _gauss),
    **dict.fromkeys(["Kirby2", "Hahn1", "Thurber"], _rational),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
    "ENSO": _enso,
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-(((x - b[2]) / b[1]) ** 2) / 2),
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
}
_PROBLEMS = json.loads(Path(__file__).with_name("nist.json").read_text())


def problem(name):
    """Its x, y, two starts, and certified values, errors and scale."""
    found = {key: np.array(value) for key, value in _PROBLEMS[name].items()}
    return found | {"y": np.log(found["y"])} if name == "Nelson" else found
