"""Measurements inside one or two rows, between the boundaries above and below them.

  +---- top ----+
[left]--site--[right]
  +--- bottom --+
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tnsim.engine import (
    STACK,
    Bundle,
    Job,
    Tensor,
    bundles,
    chain,
    largest,
    log_product,
    log_products,
    normalise,
    parallel_map,
    stack,
    stop_if_asked,
    trace,
)
from tnsim.model.sites import String
from tnsim.peps.boundary import Boundary, arrivals
from tnsim.peps.boundary_fit import RESCALE_EVERY
from tnsim.peps.kets import Kets, Pair, bra_leg, ket_leg, opened, turned
from tnsim.peps.rows import DOWN, UP, Rows


@dataclass(frozen=True, eq=False)
class Strip:
    kets: Kets
    sites: list[int]
    above: list[tuple[Tensor, ...]]
    middle: list[tuple[Tensor, ...]]  # a site's ket and bra, or their product
    below: list[tuple[Tensor, ...]]
    one: Tensor  # the environment beyond either end
    log_scale: float

    def absorb(self, env: Tensor, place: int, pair: Sequence[Tensor] | None = None) -> Tensor:
        """Move an environment over one site, in either direction."""
        stop_if_asked()
        first, last = self.above[place], self.below[place]
        if not first:  # a boundary's tensor is the costly one, and should not meet open physical legs
            first, last = last, first
        return chain(env, *first, *(pair or self.middle[place]), *last)

    def value(self, changed: Mapping[int, Pair]) -> tuple[Tensor, float]:
        """The whole network with some sites replaced: a number of order 1, and its log scale."""
        env, factors = self.one, []
        for place, site in enumerate(self.sites):
            env, factor = normalise(self.absorb(env, place, changed.get(site)))
            factors.append(factor.data)
        return env, self.log_scale + log_product(env.device, factors)


def make_strip(
    kets: Kets, rows: Rows, first: int, last: int, top: Boundary, bottom: Boundary, to_open: Collection[int] = ()
) -> Strip:
    """One in the lower half of the lattice is turned upside down, so that it looks like one in the upper half."""
    way = DOWN if first + last < len(rows) else UP
    sites = rows.strip(first, last)[::way]
    above, below = (arrivals(rows, first - 1, DOWN, top, sites), arrivals(rows, last + 1, UP, bottom, sites))[::way]
    middle = [
        turned((kets.pairs if site in to_open else kets.closed)[site], rows.around[site][::way]) for site in sites
    ]
    return Strip(kets, sites, above, middle, below, kets.constant(1), top.log_scale + bottom.log_scale)


def seam_log_value(kets: Kets, rows: Rows, row: int, top: Boundary, bottom: Boundary) -> float:
    """Of the strip with no site in it, where the boundary past `row` meets the one from below."""
    sites, own = rows.sites[row], dict(zip(dict(rows.cut(row, DOWN)), top.tensors))
    above: list[tuple[Tensor, ...]] = [(own[site],) if site in own else () for site in sites]
    below = arrivals(rows, row + 1, UP, bottom, sites)
    seam = Strip(kets, sites, above, [()] * len(sites), below, kets.constant(1), top.log_scale + bottom.log_scale)
    return seam.value({})[1]


def _closed(left: Tensor, right: Tensor) -> Tensor:
    """This long sum of mostly one sign is where single precision would lose the most."""
    return chain(left.rounded(single=False), right.rounded(single=False))


def site_values(strip: Strip, changed: Mapping[int, Pair], wanted: Sequence[String]) -> list[tuple[Tensor, float]]:
    """`Strip.value` with some sites replaced, and besides each of these operators on one other site."""
    walks = []
    for order in (strip.sites[:-1], strip.sites[:0:-1]):
        envs, factors = [strip.one], [strip.one]
        for site in order:
            env, factor = normalise(strip.absorb(envs[-1], strip.sites.index(site), changed.get(site)))
            envs, factors = [*envs, env], [*factors, factor]
        walks.append((envs, np.cumsum(np.log(stack(factors).numpy(), dtype=float))))
    (left, before), (right, after), found = *walks, []
    for string in wanted:
        ((site, pair),) = strip.kets.acted_on(string).items()
        place = strip.sites.index(site)
        value = _closed(strip.absorb(left[place], place, pair), right[~place])
        found.append((value, strip.log_scale + float(before[place] + after[~place])))
    return found


Span = tuple[int, ...]  # the positions in a strip of one or two sites, ascending


@dataclass(frozen=True, eq=False)
class Query:
    """What is asked of a strip, which was made with the sites of these places `to_open`."""

    strip: Strip
    places: Sequence[list[int]]
    strings: Sequence[String]

    def spans(self) -> list[Span]:
        where = {site: place for place, site in enumerate(self.strip.sites)}
        return [tuple(sorted([where[site] for site in place])) for place in self.places]

    def job(self) -> Job:
        strip = self.strip
        label = self if self.strings else frozenset(self.spans())
        return Job([*strip.above, *strip.middle, *strip.below], tuple(map(bra_leg, strip.sites)), label)


Reply = tuple[list[Tensor], list[Tensor], float]  # density matrices, the values of strings, and log <state|state>


def _read(strip: Strip, spans: Collection[Span], strings: Sequence[String]) -> tuple[list[Tensor], np.ndarray]:
    """For a stack of strips: the density matrices and then the strings, and the logs of the strips' values."""
    sites, count = strip.sites, len(strip.sites)
    open_sites = {place: opened(strip.middle[place], sites[place]) for span in spans for place in span}

    starts, ends = {span[0] for span in spans}, {span[1] for span in spans if span[1:]}

    factors: dict[int, Tensor] = {}  # taken out on the way to the right
    every = RESCALE_EVERY[strip.one.is_single]

    def step(env: Tensor, place: int, is_open: bool) -> tuple[Tensor, Tensor]:
        """The environment after a site, and the same with the site left open, if it is."""
        after = strip.absorb(env, place, open_sites[place] if is_open else None)
        env = trace(after, ket_leg(sites[place]), bra_leg(sites[place])) if is_open else after
        if place % every == every - 1:
            env, factors[place] = normalise(env)
        return env, after

    def carried(env: Tensor, place: int, pair: Pair | None = None) -> Tensor:
        env = strip.absorb(env, place, pair)
        return env / factors[place] if place in factors else env

    right, closing = {count - 1: strip.one}, {}  # before each site, and after it
    for place in range(count - 1, 0, -1) if spans or strings else ():
        right[place - 1], closing[place] = step(right[place], place, place in ends)

    left, densities = [strip.one], dict[Span, Tensor]()
    waiting: dict[Span, Tensor] = {}  # with the first site open, on the way to the second
    for place in range(count):
        env, after = step(left[place], place, place in starts)
        left.append(env)
        densities |= {span: _closed(env, closing[place]) for span, env in waiting.items() if span[1] == place}
        waiting = {span: carried(env, place) for span, env in waiting.items() if span[1] > place}
        waiting |= {span: after for span in spans if span[0] == place and span[1:]}
        if (place,) in spans:
            densities[place,] = _closed(after, right[place])
        closing.pop(place, None)

    found = [densities[span] for span in spans]
    for string in strings:
        changed, first, last = strip.kets.acted_on(string), *[end(map(sites.index, string)) for end in (min, max)]
        env = left[first]
        for place in range(first, last + 1):
            env = carried(env, place, changed.get(sites[place]))
        found.append(_closed(env, right[last]) / _closed(left[last + 1], right[last]))
    with np.errstate(divide="ignore"):  # a zero has the logarithm -inf, which the caller looks for
        return found, log_products([*factors.values(), largest(left[count])])


def read_strips(queries: Sequence[Query], most: int, threaded: bool) -> list[Reply]:
    """Strips that look alike are read together, in stacks of at `most` this many."""

    def read(bundle: Bundle) -> dict[int, Reply]:
        first, parts = queries[bundle.numbers[0]], bundle.stacked()
        count, spans = len(first.strip.sites), sorted(first.spans())
        one = first.strip.kets.constant(np.ones(len(bundle.jobs)), (STACK,))
        strip = replace(first.strip, above=parts[:count], middle=parts[count:-count], below=parts[-count:], one=one)
        tensors, logs = _read(strip, spans, first.strings)
        replies = {}
        for number, own, log_value in zip(bundle.numbers, bundle.apart(tensors), logs.tolist()):
            query, densities = queries[number], dict(zip(spans, own))
            replies[number] = (
                [densities[span] for span in query.spans()],
                own[len(spans) :],
                query.strip.log_scale + log_value,
            )
        return replies

    parts = parallel_map(read, bundles([query.job() for query in queries], most), threaded)
    found = {number: reply for part in parts for number, reply in part.items()}
    return [found[number] for number in range(len(queries))]
