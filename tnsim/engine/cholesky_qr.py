"""QR of a stack of tall matrices by repeated, shifted Cholesky steps (Fukaya et al., SIAM J. Sci. Comput. 42, A477).

It needs only products and small triangular matrices, which a GPU takes a whole stack at a time. A step keeps Q R as
it is, and gains up to seven digits of Q's condition, so three reach the accuracy of Householder's method.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tnsim.engine.device import Array

SHIFT = 1e-14  # for each column, relative to the Gram matrix's diagonal, so that small columns keep their digits
FLOOR = 1e-300  # for a column of zeros
LEAST_STEPS, MOST_STEPS = 3, 5
NEARLY_ISOMETRIC = 0.5  # the distance of Q†Q from 1 at which a step needs no shift, and is the last


def shifted(gram: Array, identity: Array) -> Array:
    """Positive definite in spite of rounding."""
    return gram * (1 + SHIFT * gram.shape[-1] * identity) + FLOOR * identity


@dataclass(frozen=True)
class CholeskyQr:
    """Works in double precision, and answers in that of its input."""

    xp: Any
    solve_lower: Callable[[Array, Array], Array]  # the x with lower @ x = right, for stacks

    def _conj(self, array: Array) -> Array:
        return self.xp.conj(array) if array.dtype.kind == "c" else array

    def _start(self, matrices: Array) -> tuple[Array, Array, Array]:
        identity = self.xp.eye(matrices.shape[-1])
        return self.xp.astype(matrices, self.xp.result_type(matrices, identity), copy=False), identity, identity

    def _gram(self, q: Array) -> Array:
        return self.xp.matmul(self._conj(q).mT, q)

    def _step(self, q: Array, r: Array, gram: Array) -> tuple[Array, Array]:
        upper = self._conj(self.xp.linalg.cholesky(gram)).mT
        return self.solve_lower(upper.mT, q.mT).mT, self.xp.matmul(upper, r)

    def root(self, matrices: Array) -> Array:
        """R alone, for matrices of any rank."""
        q, r, identity = self._start(matrices)
        for _ in range(LEAST_STEPS):
            q, r = self._step(q, r, shifted(self._gram(q), identity))
        return self.xp.astype(r, matrices.dtype, copy=False)

    def factors(self, matrices: Array) -> tuple[Array, Array] | None:
        """Q and R, or None if Q does not become an isometry, as when a column is zero or a solver has failed."""
        xp, (q, r, identity) = self.xp, self._start(matrices)
        for step in range(1, MOST_STEPS + 1):
            gram = self._gram(q)
            if step >= LEAST_STEPS and float(xp.sum(xp.abs(gram - identity) ** 2)) < NEARLY_ISOMETRIC**2:
                q, r = self._step(q, r, gram)
                return xp.astype(q, matrices.dtype, copy=False), xp.astype(r, matrices.dtype, copy=False)
            q, r = self._step(q, r, shifted(gram, identity))
        return None
