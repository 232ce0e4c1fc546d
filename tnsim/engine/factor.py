"""Decompositions of a tensor, or of each in a stack, seen as a matrix from its other legs to `columns`.

Which solver serves which purpose is decided here and nowhere else.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tnsim.engine.contraction import chain
from tnsim.engine.device import Array, Device
from tnsim.engine.factor_rules import traced_eigh, traced_qr, traced_svd
from tnsim.engine.tape import plain, tape_of
from tnsim.engine.tensors import STACK, TINY, Leg, Legs, Tensor, finite, fuse, split
from tnsim.errors import InputError, NumericalError, ZeroStateError
from tnsim.inputs.values import whole_number

# Singular values below these, relative to the largest, are zero to the working accuracy.
PRECISE_CUTOFF = 1e-12
GRAM_CUTOFF = 1e-6  # a Gram matrix squares them, so its noise starts near the root of the rounding error
SQUARED_CUTOFF = 6e-8  # that root, with no margin: where a noisy direction is harmless
CHOLESKY_SHIFT = 1e-14


@dataclass(frozen=True)
class Truncation:
    """The kept part U S V of a matrix. In a stack, the members of lower rank are padded with zeros."""

    u: Tensor
    s: Tensor  # of norm 1
    v: Tensor
    norm: np.ndarray  # of the kept singular values, on the host like the next two
    discarded: np.ndarray  # their share of the sum of squares
    rank: np.ndarray


def _solve(device: Device, solver: Callable[[Array], Any], matrix: Array) -> Any:
    try:
        with device.checked():
            return solver(plain(matrix))
    except np.linalg.LinAlgError as error:  # CuPy raises NumPy's class too
        raise NumericalError(
            f"a decomposition of shape {tuple(matrix.shape)} failed on the {device.name}: {error}. "
            "Check the sizes of the couplings, the time step and the tensors."
        ) from None


def _as_matrix(
    t: Tensor, columns: Legs
) -> tuple[Array, Callable[[Array, Leg], Tensor], Callable[[Array, Leg], Tensor]]:
    """The matrix, and two functions that give the legs back to a left and to a right factor."""
    sizes, columns = t.sizes, tuple(columns)
    if not sizes.keys() >= set(columns):
        raise InputError(f"the columns {list(columns)} must be legs of the tensor, which has {list(sizes)}.")
    rows = {leg: size for leg, size in sizes.items() if leg not in columns and leg != STACK}
    lead = (STACK,) if STACK in sizes else ()

    def left(data: Array, new: Leg) -> Tensor:
        if new in rows:
            raise InputError(f"the new leg {new!r} is a leg of the tensor already. Choose another name.")
        return split(t.like(data, (*lead, None, new)), None, rows)

    def right(data: Array, new: Leg) -> Tensor:
        return split(t.like(data, (*lead, new, None)), None, {leg: sizes[leg] for leg in columns})

    return fuse(t, {0: tuple(rows), 1: columns}).data, left, right


@functools.lru_cache(maxsize=256)
def _identity(device: Device, size: int) -> Array:
    return device.put(np.eye(size))


def _adjoint(t: Tensor, matrix: Array) -> Array:
    return t.device.xp.conj(matrix).mT if t.is_complex else matrix.mT


def _qr(device: Device, matrix: Array) -> Sequence[Array]:
    q, r = _solve(device, device.xp.linalg.qr, matrix)
    return traced_qr(device, matrix, q, r) if tape_of([matrix]) else (q, r)


def qr(t: Tensor, columns: Legs, new: Leg) -> tuple[Tensor, Tensor]:
    """An isometry Q, and R, which takes `columns`. They share the leg `new`."""
    matrix, left, right = _as_matrix(t, columns)
    q, r = _qr(t.device, matrix)
    return left(q, new), right(r, new)


def gram_root(t: Tensor, columns: Legs, new: Leg, precise: bool) -> Tensor:
    """A small R, with the legs `new` and `columns`, for which R†R = t†t.

    Unless `precise`, it comes from the Gram matrix, and holds noise below `GRAM_CUTOFF`.
    """
    matrix, _, right = _as_matrix(t, columns)
    if matrix.shape[-2] <= matrix.shape[-1]:
        return right(matrix, new)
    if precise:
        return right(_solve(t.device, t.device.qr_r, matrix), new)
    gram, identity = _adjoint(t, matrix) @ matrix, _identity(t.device, matrix.shape[-1])
    # The shift is relative to each diagonal entry, so that columns of very different sizes all keep their digits.
    shifted = gram * (1 + CHOLESKY_SHIFT * matrix.shape[-1] * identity) + TINY * identity
    try:
        return right(_adjoint(t, _solve(t.device, t.device.xp.linalg.cholesky, shifted)), new)
    except NumericalError:
        return gram_root(t, columns, new, precise=True)


def eigh(t: Tensor, pairs: Mapping[Any, Leg], new: Leg) -> tuple[Tensor, Tensor]:
    """The eigenvalues of a Hermitian matrix, ascending, and its eigenvectors. `pairs` maps its rows to its columns.

    Only the lower triangle is read.
    """
    order = (*[STACK] * (STACK in t.legs), *pairs, *pairs.values())
    if set(order) != set(t.legs) or any(t.size(row) != t.size(column) for row, column in pairs.items()):
        raise InputError(f"eigh needs each leg of {t.sizes} paired with one of its size, as in {{row: column}}.")
    matrix, left, _ = _as_matrix(t.like(t.aligned(order), order), tuple(pairs.values()))
    values, vectors = _solve(t.device, t.device.xp.linalg.eigh, matrix)
    values, vectors = traced_eigh(t.device, matrix, values, vectors) if tape_of([matrix]) else (values, vectors)
    return t.like(values, (*[STACK] * (STACK in t.legs), new)), left(vectors, new)


def solve(matrix: Tensor, right: Tensor, unknowns: dict[Any, Any], shift: float) -> Tensor:
    """The x with matrix x = right, for a positive matrix plus `shift` times its largest entry.

    `unknowns` maps each leg that the matrix shares with `right` to the leg that it shares with x.
    """
    xp, sizes = matrix.device.xp, {new: right.size(old) for old, new in unknowns.items()}
    others = {leg: size for leg, size in right.sizes.items() if leg not in unknowns and leg != STACK}
    square = fuse(matrix, {0: tuple(unknowns), 1: tuple(sizes)}).data
    square = square + (shift * xp.max(xp.abs(square), axis=(-2, -1), keepdims=True) + TINY) * _identity(
        matrix.device, square.shape[-1]
    )
    wanted = fuse(right, {"unknown": tuple(unknowns), "other": tuple(others)})
    found = wanted.like(_solve(matrix.device, lambda own: xp.linalg.solve(own, wanted.data), square))
    return split(split(found, "unknown", sizes), "other", others)


def eigenvalues(t: Tensor, columns: Legs, new: Leg) -> Tensor:
    """Those of `eigh`, without the vectors."""
    values = _solve(t.device, t.device.xp.linalg.eigvalsh, _as_matrix(t, columns)[0])
    return t.like(values, (*[STACK] * (STACK in t.legs), new))


def svd(t: Tensor, columns: Legs, new: Leg, max_rank: int | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """U, S and V, with t = U S V up to the truncation. The rank comes from the shape and the cap, never from values.

    That makes this the one to differentiate: a matrix of low rank can have a derivative of higher rank.
    """
    matrix, left, right = _as_matrix(t, columns)
    u, s, v = _solve(t.device, t.device.svd, matrix)
    rank = s.shape[-1] if max_rank is None else min(s.shape[-1], whole_number(max_rank, "max_rank"))
    u, s, v = (
        traced_svd(t.device, matrix, (u, s, v), rank)
        if tape_of([matrix])
        else (u[..., :rank], s[..., :rank], v[..., :rank, :])
    )
    return left(u, new), t.like(s, (*[STACK] * (STACK in t.legs), new)), right(v, new)


def truncated_svd(t: Tensor, columns: Legs, new: Leg, max_rank: int, precise: bool = True) -> Truncation:
    """At most `max_rank` singular values, without those that are zero to the working accuracy.

    Unless `precise`, it diagonalises the Gram matrix, which takes half the time and resolves half the digits.
    The singular values reach the host once, and everything that depends on them is decided there.
    """
    device, xp = t.device, t.device.xp
    matrix, left, right = _as_matrix(t, columns)
    if precise:
        u, values, v = _solve(device, device.svd, matrix)
        s = finite(device.to_host(values), "a singular value")
    else:
        values, u = _solve(device, xp.linalg.eigh, matrix @ _adjoint(t, matrix))
        s = np.sqrt(np.maximum(finite(device.to_host(values), "a singular value")[..., ::-1], 0))

    kept = s > (PRECISE_CUTOFF if precise else GRAM_CUTOFF) * s[..., :1]
    kept[..., max_rank:] = False
    rank = kept.sum(axis=-1)
    if not rank.all():
        raise ZeroStateError
    size = int(rank.max())
    squares = np.square(s / s[..., :1])
    kept_weight, lost_weight = (squares * kept).sum(axis=-1), (squares * ~kept).sum(axis=-1)
    norm = s[..., 0] * np.sqrt(kept_weight)
    s, kept = s[..., :size], kept[..., :size]

    u = u[..., :size] if precise else u[..., : -size - 1 : -1] if size < u.shape[-1] else u[..., ::-1]
    u = u * device.put(kept[..., None, :].astype(float))
    if precise:
        v = v[..., :size, :] * device.put(kept[..., None].astype(float))
    else:
        v = (_adjoint(t, u) @ matrix) * device.put((kept / np.maximum(s, TINY))[..., None])
    weights = t.like(device.put(s * kept / norm[..., None]), (*[STACK] * (STACK in t.legs), new))
    return Truncation(left(u, new), weights, right(v, new), norm, lost_weight / (kept_weight + lost_weight), rank)


@dataclass(frozen=True)
class Dominant:
    """The leading left singular vectors of a plain or block-sparse matrix."""

    u: Tensor
    s: np.ndarray  # on the host, in the order of u's new leg
    discarded: float  # the share of the sum of squares


def dominant(t: Tensor, columns: Legs, new: Leg, max_rank: int, squared: bool = False) -> Dominant:
    """At most `max_rank`, without those that are zero to the working accuracy.

    If `squared`, `t` is the matrix times its adjoint, with `columns` in the order of the rows. That is over twice as
    fast, and resolves half the digits.
    """
    device, (matrices, left) = t.device, t.matrices(columns)
    if squared:
        found = [_solve(device, device.xp.linalg.eigh, matrix) for matrix in matrices]
        vectors, values = [u[:, ::-1] for _, u in found], [own[::-1] for own, _ in found]
    else:
        vectors, values, _ = map(list, zip(*[_solve(device, device.svd, matrix) for matrix in matrices]))
    s = finite(device.to_host(device.xp.concat(values)), "a singular value")
    s = np.sqrt(np.maximum(s, 0)) if squared else s
    if not s.max() > 0:
        raise ZeroStateError
    kept = np.zeros(len(s), dtype=bool)
    kept[np.argsort(-s, kind="stable")[:max_rank]] = True
    kept &= s > (SQUARED_CUTOFF if squared else PRECISE_CUTOFF) * s.max()
    ranks = np.add.reduceat(kept, np.cumsum([0] + [own.shape[0] for own in values[:-1]]), dtype=int).tolist()
    squares = np.square(s / s.max())
    u = left([own[:, :rank] for own, rank in zip(vectors, ranks)], new)
    return Dominant(u, s[kept], float(squares[~kept].sum() / squares.sum()))


def refined(t: Tensor, guess: Tensor, new: Leg) -> Dominant:
    """`dominant`, by one step of subspace iteration from a nearby `guess` of its u, whose rank and charges it keeps.

    Two QR decompositions cost a third of an SVD and lose no digits. The rows of the second R stand in for the
    singular values (Stewart, SIAM J. Sci. Comput. 20, 1336).
    """
    device, xp = t.device, t.device.xp
    matrices, left = chain(t, isometry(chain(t, guess.conj()), (new,), new).conj()).matrices((new,))
    vectors, roots = zip(*[_qr(device, matrix) for matrix in matrices])
    squares = [xp.abs(xp.vecdot(own, own)) for own in (*roots, xp.reshape(t.data, (1, -1)))]
    kept, (whole,) = np.split(finite(device.to_host(xp.concat(squares)), "a singular value"), [-1])
    return Dominant(left(vectors, new), np.sqrt(kept), max(0.0, float(1 - kept.sum() / whole)))


def isometry(t: Tensor, columns: Legs, new: Leg) -> Tensor:
    """The Q of `qr`, for a plain or a block-sparse tensor."""
    matrices, left = t.matrices(columns)
    return left([_qr(t.device, matrix)[0] for matrix in matrices], new)
