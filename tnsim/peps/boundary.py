"""Boundary MPS pass rows of kets and bras.

One that goes up reads its row from right to left. Turned so, it looks like one that goes down from the other edge,
and small ones go through the fit together, as a stack.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tnsim.engine import Job, Legs, Tensor, bundles
from tnsim.peps.boundary_fit import fit_row
from tnsim.peps.kets import Kets, Pair, turned
from tnsim.peps.rows import DOWN, Rows


@dataclass(frozen=True, eq=False)
class Boundary:
    """exp(log_scale) times an MPS with a tensor for each site of `Rows.cut`."""

    tensors: tuple[Tensor, ...] = ()
    log_scale: float = 0.0
    exact: bool = True  # chi has not limited any bond so far
    tail: float = 0.0  # a measure of what this row's truncation lost
    ends_right: bool = False  # the last sweep ran to the right, so all but the last tensor are isometries


def arrivals(rows: Rows, row: int, way: int, boundary: Boundary, order: Sequence[int]) -> list[tuple[Tensor, ...]]:
    """For each site of `order`, the tensors that it is the first to need of the boundary past `row`."""
    found: list[tuple[Tensor, ...]] = [() for _ in order]
    along = 1 if rows.along[order[0]] <= rows.along[order[-1]] else -1
    for t, place in zip(boundary.tensors[::along], rows.meetings(row, way, order)[::along]):
        found[place] += (t,)
    return found


@dataclass(frozen=True, eq=False)
class Crossing:
    """A boundary before a row. `guess` is like the one past it, of any size, and `changed` replaces some sites."""

    rows: Rows
    row: int
    way: int
    old: Boundary
    guess: Boundary | None = None
    changed: Mapping[int, Pair] = field(default_factory=dict)

    @property
    def plan(self) -> tuple[int, bool]:
        """The number of sweeps, and whether the guess's environments follow the order of the sites."""
        forward = self.guess is None or self.guess.ends_right == (self.way == DOWN)
        return 1 if self.guess and not self.changed else 2, forward

    def emitted(self) -> dict[int, Legs]:
        """The legs that lead into the next row, by the place of their site."""
        cut, sites = dict(self.rows.cut(self.row, self.way)), self.rows.sites[self.row][:: self.way]
        return {n: (*cut[site], *[~bond for bond in cut[site]]) for n, site in enumerate(sites) if site in cut}

    def job(self, kets: Kets) -> Job:
        """Its parts are the steps, and last the guess."""
        rows, row, way = self.rows, self.row, self.way
        sites = rows.sites[row][::way]
        steps = [
            (*above, *turned(self.changed.get(site) or kets.closed[site], rows.around[site][::way]))
            for above, site in zip(arrivals(rows, row - way, way, self.old, sites), sites)
        ]
        guess = tuple([t.constant() for t in self.guess.tensors[::way]]) if self.guess else ()
        links = tuple([("link", way, row, number) for number in range(len(rows.cut(row, way)) + 1)])
        return Job([*steps, guess], links[::way], self.plan)


def pass_rows(kets: Kets, crossings: Sequence[Crossing], chi: int) -> list[Boundary]:
    """The boundary past each row. Those that look alike are stacked, so large ones should come alone."""
    found: dict[int, Boundary] = {}
    for bundle in bundles([crossing.job(kets) for crossing in crossings], len(crossings)):
        first, (*steps, guess) = crossings[bundle.numbers[0]], bundle.stacked()
        sweeps, forward = first.plan
        fit = fit_row(steps, first.emitted(), bundle.jobs[0].later, chi, guess, forward, sweeps)
        for number, tensors, log_scale, tail in zip(
            bundle.numbers, bundle.apart(fit.tensors), fit.log_scales.tolist(), fit.tails.tolist()
        ):
            old, way = crossings[number].old, crossings[number].way
            found[number] = Boundary(
                tuple(tensors[::way]),
                old.log_scale + log_scale,
                old.exact and fit.exact,
                tail,
                fit.ends_forward == (way == DOWN),
            )
    return [found[number] for number in range(len(crossings))]


def pass_row(kets: Kets, crossing: Crossing, chi: int) -> Boundary:
    return pass_rows(kets, [crossing], chi)[0]
