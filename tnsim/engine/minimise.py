"""Preconditioned L-BFGS (Nocedal and Wright, Numerical Optimization, ch. 7), on a vector held as one tensor."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tnsim.engine.contraction import chain
from tnsim.engine.stacks import join
from tnsim.engine.tensors import Tensor, fuse, select, split

ENTRY = "entry"
MEMORY = 40  # steps
FIRST_STEP, LONGEST_STEP = 0.02, 0.3  # relative to the vector's length

Objective = Callable[[Tensor], tuple[float, Tensor]]  # the value, which is infinite out of bounds, and the gradient
Pairs = tuple[tuple[Tensor, Tensor, float], ...]  # a step, the gradient's change over it, and their overlap


@dataclass(frozen=True)
class Descent:
    point: Tensor
    value: float
    gradient: Tensor
    pairs: Pairs


def flatten(tensors: Sequence[Tensor], like: Sequence[Tensor]) -> Tensor:
    return join([fuse(t, {ENTRY: own.legs}) for t, own in zip(tensors, like)], ENTRY)


def unflatten(vector: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    tensors, start = [], 0
    for own in like:
        part = slice(start, start := start + math.prod(own.sizes.values()))
        tensors.append(split(select(vector, ENTRY, part), ENTRY, own.sizes))
    return tensors


def dot(a: Tensor, b: Tensor) -> float:
    return chain(a.conj(), b).item().real


def _direction(at: Descent, precondition: Callable[[Tensor], Tensor]) -> Tensor:
    way, shares = at.gradient, []
    for step, change, overlap in reversed(at.pairs):
        shares.append(dot(step, way) / overlap)
        way = way - change * shares[-1]
    way = precondition(way)
    if at.pairs:
        _, change, overlap = at.pairs[-1]
        way = way * (overlap / dot(change, precondition(change)))
    for step, change, overlap in at.pairs:
        way = way + step * (shares.pop() - dot(change, way) / overlap)
    relative = math.sqrt(dot(way, way) / dot(at.point, at.point)) + 1e-300
    return way * -(min(1, LONGEST_STEP / relative) if at.pairs else FIRST_STEP / relative)


def descend(
    objective: Objective, at: Descent, precondition: Callable[[Tensor], Tensor], noise: float
) -> Descent | None:
    """One step, or None if none goes down. `noise` is how far two values of the objective can be trusted to compare."""
    way = _direction(at, precondition)
    for _ in range(5):
        slope = dot(at.gradient, way)
        if not slope < 0:
            break
        value, gradient = objective(at.point + way)
        if value <= at.value + 1e-4 * slope + noise:
            change = gradient - at.gradient
            pairs = (*at.pairs, (way, change, overlap)) if (overlap := dot(way, change)) > 0 else at.pairs
            return Descent(at.point + way, value, gradient, pairs[-MEMORY:])
        way = way * min(max(-slope / (2 * (value - at.value - slope)), 0.1), 0.5)  # the lowest point of a parabola
    return descend(objective, Descent(at.point, at.value, at.gradient, ()), precondition, noise) if at.pairs else None
