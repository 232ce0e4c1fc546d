"""The order in which a network is contracted, what that costs, and the legs to slice so that it fits.

A network here is only shapes: the legs of each tensor, by number, and the size of each leg. Searches use a seed
and a count of trials, never a clock, so the same network always gets the same path.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from tnsim.engine.layout import Order
from tnsim.engine.limits import stop_if_asked
from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.values import show_bytes

Path = tuple[tuple[int, int], ...]  # pairs to contract; each result takes the next free number

OPTIMAL_UP_TO = 7  # tensors
SEARCH_WORK = 1e6  # multiplications that take as long as one greedy trial spends on one tensor
MAX_WORK = 1e17  # multiplications; weeks on a CPU and hours on a GPU
MAX_SLICES = 2**24


@dataclass(frozen=True)
class Network:
    inputs: tuple[Order, ...]
    sizes: Order
    output: Order = ()


@dataclass(frozen=True)
class Tree:
    """A path, with the legs of every input and then of every step's result."""

    network: Network
    path: Path
    legs: tuple[frozenset[int], ...]

    def entries(self, legs: Collection[int], sliced: Collection[int] = ()) -> float:
        return math.prod([float(self.network.sizes[leg]) for leg in legs if leg not in sliced])

    def work(self, sliced: Collection[int] = ()) -> float:
        """Multiplications, over all slices."""
        return self.entries(sliced) * sum(self.entries(self.legs[a] | self.legs[b], sliced) for a, b in self.path)

    def peak(self, sliced: Collection[int] = ()) -> float:
        """The most entries alive at once, not counting the inputs. A step may copy both of its operands."""
        held = [self.entries(legs, sliced) for legs in self.legs]
        inputs, alive, peak = len(self.network.inputs), 0.0, 0.0
        for result, pair in enumerate(self.path, inputs):
            alive += held[result]
            peak = max(peak, alive + max(held[result], held[pair[0]] + held[pair[1]]))
            alive -= sum(held[node] for node in pair if node >= inputs)
        return peak


def grow_tree(network: Network, path: Sequence[Sequence[int]]) -> Tree:
    uses = Counter(leg for legs in (*network.inputs, network.output) for leg in legs)
    seen: list[dict[int, int] | None] = [dict.fromkeys(legs, 1) for legs in network.inputs]
    legs = [frozenset(legs) for legs in network.inputs]
    for pair in path:
        merged: dict[int, int] = {}
        for node in pair:
            counts = seen[node] if len(pair) == 2 and 0 <= node < len(seen) else None
            if counts is None:
                raise InputError(
                    f"the path's step {tuple(pair)} must name two tensors that exist and are still unused."
                )
            seen[node] = None
            for leg, count in counts.items():
                merged[leg] = merged.get(leg, 0) + count
        seen.append({leg: count for leg, count in merged.items() if count < uses[leg]})
        legs.append(frozenset(seen[-1] or ()))
    if len(path) != len(network.inputs) - 1:
        raise InputError(f"a path over {len(network.inputs)} tensors needs {len(network.inputs) - 1} steps.")
    return Tree(network, tuple((a, b) for a, b in path), tuple(legs))


def in_order(order: Sequence[int]) -> Path:
    """The path that takes in one tensor after another."""
    count = len(order)
    return tuple((order[0] if step == 0 else count + step - 1, node) for step, node in enumerate(order[1:]))


def _pairs(steps: Sequence[Sequence[int]], count: int) -> Path:
    """cotengra's steps, which may also act on one tensor or on several, as pairs."""
    names, path = list(range(count)), []
    for step in steps:
        result = names[step[0]]
        for node in step[1:]:
            path.append((result, names[node]))
            result = count + len(path) - 1
        names.append(result)
    return tuple(path)


@functools.lru_cache(maxsize=512)
def find_tree(network: Network, hints: tuple[Order, ...] = (), uses: float = 1) -> Tree:
    """A cheap tree. The search goes on while it costs much less than `uses` contractions would.

    `hints` are orders of the tensors to try as well: on a lattice, a plain sweep is hard to beat.
    """
    count = len(network.inputs)
    best = min((grow_tree(network, in_order(order)) for order in (*hints, range(count))), key=Tree.work)
    if count < 3 or (count > OPTIMAL_UP_TO and uses * best.work() < SEARCH_WORK * count / 10):
        return best
    from cotengra.pathfinders.path_basic import RandomGreedyOptimizer, optimize_optimal

    problem = (network.inputs, network.output, dict(enumerate(network.sizes)))
    if count <= OPTIMAL_UP_TO:
        return grow_tree(network, _pairs(optimize_optimal(*problem, use_ssa=True), count))
    for trials in (1, 4, 16, 64, 256):
        stop_if_asked()
        work = uses * best.work()
        if trials > 1 and (work < 10 * trials * count * SEARCH_WORK or (trials > 4 and work > 1e4 * MAX_WORK)):
            break
        steps = RandomGreedyOptimizer(max_repeats=trials, seed=trials, parallel=False).ssa_path(*problem)
        best = min(best, grow_tree(network, _pairs(steps, count)), key=Tree.work)
    return best


def find_slices(tree: Tree, bytes_needed: Callable[[Order], float], budget: int) -> Order:
    """Legs to fix, one value at a time, so that `bytes_needed` is within the budget."""
    sliced: Order = ()
    while True:
        needed, work = bytes_needed(sliced), tree.work(sliced)
        if work > MAX_WORK or tree.entries(sliced) > MAX_SLICES:
            raise TooLargeError(
                f"within {show_bytes(budget)} of memory this contraction takes over {min(work, 1e300):.0e} "
                f"multiplications in {tree.entries(sliced):.0f} or more slices"
            )
        if needed <= budget:
            return sliced
        widest = max(tree.legs, key=lambda legs: tree.entries(legs, sliced))
        options = [(*sliced, leg) for leg in sorted(widest) if leg not in (*sliced, *tree.network.output)]
        if not options:
            raise TooLargeError(f"this contraction needs {show_bytes(needed)}, over the budget of {show_bytes(budget)}")
        sliced = min(options, key=lambda option: tree.work(option) * bytes_needed(option))
