"""A stack of matrix products as BLAS sees it: sizes, strides and offsets, in entries.

CuPy's own `matmul` first copies every stack that is transposed or strided, which takes as long as the product.
"""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

Shape = tuple[int, ...]

LONG_SUM = 2048  # terms for each product of a stack; past this, cuBLAS is faster on them one by one


class Operand(NamedTuple):
    transposed: bool  # it lies column by column
    pitch: int  # from one row, or column, to the next


def operand(shape: Shape, strides: Shape) -> Operand | None:
    """None if BLAS cannot read these matrices where they lie."""
    (rows, columns), (down, across) = shape[-2:], strides[-2:]
    if (across == 1 or columns == 1) and (down >= columns or rows == 1):
        return Operand(False, down if rows > 1 else columns)
    if (down == 1 or rows == 1) and (across >= rows or columns == 1):
        return Operand(True, across if columns > 1 else rows)
    return None


@dataclass(frozen=True, eq=False)
class Gemm:
    left: Operand
    right: Operand
    shape: Shape  # of the result, which is contiguous
    summed: int
    offsets: np.ndarray  # of each product's left, right and resulting matrix: 3 rows
    steps: Shape | None  # between the offsets, if they are evenly spaced

    @property
    def one_by_one(self) -> bool:
        """cuBLAS shares a long sum among the cores of a GPU only if it has a single product."""
        return self.summed > LONG_SUM * self.offsets.shape[1]


@functools.lru_cache(maxsize=2**12)
def plan_gemm(a: Shape, a_strides: Shape, b: Shape, b_strides: Shape) -> Gemm | None:
    """For arrays of these shapes, whose leading axes broadcast. None if one of them must be copied first."""
    left, right = operand(a, a_strides), operand(b, b_strides)
    if left is None or right is None:
        return None
    loops = np.broadcast_shapes(a[:-2], b[:-2])

    def starts(shape: Shape, strides: Shape) -> np.ndarray:
        places = sum(index * stride for index, stride in zip(np.indices(shape[:-2], sparse=True), strides))
        return np.broadcast_to(places, loops).ravel()

    offsets = np.array([starts(a, a_strides), starts(b, b_strides), np.arange(math.prod(loops)) * a[-2] * b[-1]])
    steps = offsets[:, :2][:, -1:]
    even = (steps >= 0).all() and (np.diff(offsets) == steps).all()
    return Gemm(left, right, (*loops, a[-2], b[-1]), a[-1], offsets, tuple(steps[:, 0].tolist()) if even else None)
