"""Decompositions on the tape.

Equal or zero values have no derivative of their own, yet a product of the factors has one. So while a tape records,
equal values are moved apart and zeros are lifted, by about the root of the rounding error. The textbook formulas then
hold for the matrix that the factors form, and both the value and the gradient keep half of their digits there.
"""

from typing import Any

import numpy as np

from tnsim.engine.device import Array, Device
from tnsim.engine.rules import conjugate
from tnsim.engine.tape import plain, record

APART = 2.0**-27  # relative to the largest value
SINGULAR = 1e-9  # a diagonal entry of R, relative to the largest


def _adjoint(xp: Any, matrix: Array) -> Array:
    return conjugate(xp, matrix).mT


def _or_zeros(xp: Any, gradients: tuple[Any, ...], values: tuple[Array, ...]) -> list[Array]:
    return [xp.zeros_like(value) if gradient is None else gradient for gradient, value in zip(gradients, values)]


def _inverse_gaps(values: np.ndarray) -> np.ndarray:
    """1 / (value j - value i), and 0 on the diagonal and where the truncation cuts through equal values."""
    gaps = values[..., None, :] - values[..., :, None]
    return np.divide(1, gaps, out=np.zeros_like(gaps), where=np.abs(gaps) > 1e-13 * np.abs(values[..., None, :]))


def _lifted(s: np.ndarray, rank: int) -> np.ndarray:
    s, top = s.copy(), np.where(s[..., 0] > 0, s[..., 0], 1e-100)
    for index in reversed(range(rank)):
        floor = APART * top + (s[..., index + 1] if index + 1 < rank else 0)
        s[..., index] = np.maximum(s[..., index], floor)
    return s


def traced_svd(device: Device, matrix: Any, factors: tuple[Array, Array, Array], rank: int) -> list[Any]:
    """The leading U, S and V†. The discarded ones enter the derivative, which makes it exact."""
    xp, (u, values, vh) = device.namespace, factors
    host = _lifted(device.to_host(values), rank)
    s, size, top = device.put(host), host.shape[-1], host[..., :1]
    kept = u[..., :rank], s[..., :rank], vh[..., :rank, :]

    def back(*gradients: Any) -> list[Any]:
        gu, gs, gvh = _or_zeros(xp, gradients, kept)
        gv, v, wide = _adjoint(xp, gvh), _adjoint(xp, vh), device.put(np.eye(rank, size))
        j, k = _adjoint(xp, u) @ gu, vh @ gv
        skew_j, skew_k = (own @ wide - _adjoint(xp, own @ wide) for own in (j, k))
        gaps = device.put(_inverse_gaps((host / top) ** 2) / top[..., None] ** 2)
        over = device.put(1 / host[..., None, :rank])
        core = (skew_j * s[..., None, :] + s[..., None] * skew_k) * gaps
        core = core + (wide.mT * (gs[..., None, :] + skew_j[..., :rank] * over / 2)) @ wide
        outside = ((gu - u @ j) * over) @ kept[2] + kept[0] @ _adjoint(xp, (gv - v @ k) * over)
        return [u @ core @ vh + outside]

    return record([matrix], kept, back, factors)


def traced_eigh(device: Device, matrix: Any, values: Array, vectors: Array) -> list[Any]:
    xp, host = device.namespace, device.to_host(values).copy()
    gap = APART * np.maximum(np.abs(host).max(axis=-1), 1e-100)
    for index in range(1, host.shape[-1]):
        host[..., index] = np.maximum(host[..., index], host[..., index - 1] + gap)
    values = device.put(host)

    def back(*gradients: Any) -> list[Any]:
        gw, gv = _or_zeros(xp, gradients, (values, vectors))
        core = (_adjoint(xp, vectors) @ gv) * device.put(_inverse_gaps(host))
        core = (core + _adjoint(xp, core)) / 2 + device.put(np.eye(host.shape[-1])) * gw[..., None, :]
        return [vectors @ core @ _adjoint(xp, vectors)]

    return record([matrix], [values, vectors], back, [vectors])


def traced_qr(device: Device, matrix: Any, q: Array, r: Array) -> list[Any]:
    """Where R is singular, Q is not unique, and only what is the same for each choice has a derivative."""
    xp, size = device.namespace, r.shape[-2]
    diagonal = np.abs(device.to_host(xp.linalg.diagonal(r)))
    if (diagonal <= SINGULAR * diagonal.max(axis=-1, keepdims=True)).any():
        q, values, vh = device.svd(plain(matrix))
        s = device.put(_lifted(device.to_host(values), size)[..., None])

        def back_singular(*gradients: Any) -> list[Any]:
            gq, gr = _or_zeros(xp, gradients, (q, vh))
            return [q @ gr + (gq - q @ (_adjoint(xp, q) @ gq)) @ (vh / s)]

        return record([matrix], [q, s * vh], back_singular, [q, vh])

    def back(*gradients: Any) -> list[Any]:
        gq, gr = _or_zeros(xp, gradients, (q, r))
        inside = _adjoint(xp, q) @ gq
        turn = inside - gr @ _adjoint(xp, r)
        turn = (turn - _adjoint(xp, turn)) * device.put(np.tri(size) - np.eye(size) / 2)
        moved = (gq + q @ (turn - inside)) @ _adjoint(xp, xp.linalg.inv(r[..., :size]))
        return [q @ gr + (moved if size == r.shape[-1] else moved @ device.put(np.eye(size, r.shape[-1])))]

    return record([matrix], [q, r], back, [q, r])
