"""Lanczos methods for a Hermitian operator that is given as a function on tensors."""

import math
from collections.abc import Callable

import numpy as np

from tnsim.engine.contraction import chain
from tnsim.engine.limits import stop_if_asked
from tnsim.engine.tensors import Tensor, finite, norm

Operator = Callable[[Tensor], Tensor]

BREAKDOWN = 1e-13  # a new direction this small, relative to the operator, is rounding noise
EXPONENTIAL_ERROR = 1e-13


def overlap(a: Tensor, b: Tensor) -> complex:
    return chain(a.conj(), b).item()


def _combination(basis: list[Tensor], coefficients: np.ndarray) -> Tensor:
    result = basis[0] * coefficients[0]
    for vector, coefficient in zip(basis[1:], coefficients[1:]):
        result = result + vector * coefficient
    return result


def _extend(operator: Operator, basis: list[Tensor], matrix: np.ndarray) -> float:
    """Fill in the last vector's column of `matrix`, and add the next vector. Returns its size, or else 0."""
    stop_if_asked()
    last = len(basis) - 1
    new = operator(basis[-1])
    new = new.like(new.aligned(basis[-1].legs), basis[-1].legs)
    matrix[last, last] = overlap(basis[-1], new).real
    for index in np.flatnonzero(matrix[last, : last + 1]):
        new = new - basis[index] * matrix[last, index]
    for vector in basis:  # rounding errors would otherwise bring copies of converged states back
        new = new - vector * overlap(vector, new)
    size = float(finite(norm(new).numpy(), "a Lanczos vector"))
    if size <= BREAKDOWN * np.abs(matrix).max():
        return 0.0
    basis.append(new / size)
    matrix[last + 1, last] = matrix[last, last + 1] = size
    return size


def lowest(
    operator: Operator, start: Tensor, vectors: int, restarts: int, tolerance: float
) -> tuple[Tensor, float, float]:
    """The lowest eigenvector, its eigenvalue and its residual, by thick-restart Lanczos (Wu and Simon, 2000).

    It holds about 1.3 times `vectors` tensors, and stops early once the residual is under `tolerance`.
    """
    basis, matrix = [start / norm(start)], np.zeros((vectors + 1, vectors + 1))
    while True:
        count = len(basis)
        size = _extend(operator, basis, matrix)
        values, rotation = np.linalg.eigh(matrix[:count, :count])
        residual = abs(size * rotation[-1, 0])
        restarts -= count == vectors
        if residual <= tolerance or restarts < 0:
            vector = _combination(basis[:count], rotation[:, 0])
            return vector / norm(vector), float(values[0]), float(residual)
        if count == vectors:
            kept = max(1, vectors // 3)
            basis = [*(_combination(basis[:count], rotation[:, index]) for index in range(kept)), basis[-1]]
            matrix = np.zeros_like(matrix)
            matrix[:kept, :kept] = np.diag(values[:kept])
            matrix[kept, :kept] = matrix[:kept, kept] = size * rotation[-1, :kept]


def exponential(operator: Operator, start: Tensor, factor: complex, vectors: int) -> tuple[Tensor, float]:
    """exp(factor * operator) on a vector of norm 1: the normalised result, and the log of its norm."""
    log_norm, left = 0.0, 1.0
    while left > 0:
        basis, matrix, share = [start], np.zeros((vectors + 1, vectors + 1)), left
        while True:
            count = len(basis)
            if len(basis) <= vectors and share == left:
                size = _extend(operator, basis, matrix)
                values, rotation = np.linalg.eigh(matrix[:count, :count])
            exponents = share * factor * values
            shift = float(exponents.real.max())
            coefficients = rotation @ (np.exp(exponents - shift) * rotation[0, :])
            length = float(np.linalg.norm(coefficients))
            if size == 0 or (len(values) > 1 and abs(coefficients[-1]) <= EXPONENTIAL_ERROR * length):
                break
            if len(basis) > vectors:  # the basis is full, so go only part of the way
                share /= 2
        start = _combination(basis[: len(values)], coefficients / length)
        log_norm += shift + math.log(length)
        left -= share
    return start, log_norm
