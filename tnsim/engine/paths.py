"""The order in which a network is contracted, what that costs, and the legs to slice so that it fits.

A network here is only shapes: the legs of each tensor, by number, and the size of each leg. Searches use a seed
and a count of trials, never a clock, so the same network always gets the same path. For that reason too they do
without cotengrust (`accel=False`), which cotengra would take if it is installed, and which refuses numbered legs.
"""

import functools
import math
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace

from tnsim.engine.layout import Order
from tnsim.engine.limits import stop_if_asked
from tnsim.errors import InputError, TooLargeError
from tnsim.inputs.values import show_bytes

Path = tuple[tuple[int, int], ...]  # pairs to contract; each result takes the next free number

OPTIMAL_UP_TO = 7  # tensors
ANNEALINGS = 3
# Multiplications that take as long as:
TRAFFIC = 16  # writing an entry and reading it again
STEP_WORK = 4e5  # Python's part of a step
SEARCH_WORK = 1e6  # one greedy trial's time on one tensor
ANNEAL_WORK = 4e7  # one annealing's time on one tensor
POLISH_WORK = 1e8  # reordering the branches at one step

MAX_WORK = 1e17  # multiplications; weeks on a CPU and hours on a GPU
HOPELESS = 1e6  # no search gains this factor on its first trial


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

    def entries(self, legs: Collection[int]) -> float:
        return math.prod([float(self.network.sizes[leg]) for leg in legs])

    @functools.cached_property
    def step_work(self) -> list[float]:
        results = self.legs[len(self.network.inputs) :]
        return [
            self.entries(self.legs[a] | self.legs[b]) + TRAFFIC * self.entries(result) + STEP_WORK
            for (a, b), result in zip(self.path, results)
        ]

    def work(self) -> float:
        """Multiplications, with memory traffic and Python's time counted at their rate."""
        return sum(self.step_work)

    def peak(self) -> float:
        """The most entries alive at once, not counting the inputs. A step may copy both of its operands."""
        held = [self.entries(legs) for legs in self.legs]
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


def _problem(network: Network) -> tuple[tuple[Order, ...], Order, dict[int, int]]:
    return network.inputs, network.output, dict(enumerate(network.sizes))


def _polished(tree: Tree) -> Tree:
    """Reorder the costliest branches, a few at a time, in the best way."""
    from cotengra import ContractionTree
    from cotengra.pathfinders.path_basic import OptimalOptimizer

    stop_if_asked()
    polished, cost = ContractionTree.from_path(*_problem(tree.network), ssa_path=tree.path), f"combo-{TRAFFIC}"
    best = OptimalOptimizer(minimize=cost, accel=False)
    polished.subtree_reconfigure(minimize=cost, optimize=best, maxiter=min(len(tree.path), 64), seed=0, inplace=True)
    return min(tree, grow_tree(tree.network, _pairs(polished.get_ssa_path(), len(tree.path) + 1)), key=Tree.work)


def _annealed(tree: Tree, seed: int) -> Tree:
    """Random local changes, which get out of the dips where `_polished` stays."""
    from cotengra import ContractionTree

    stop_if_asked()
    moved = ContractionTree.from_path(*_problem(tree.network), ssa_path=tree.path)
    moved.simulated_anneal(tsteps=20, numiter=10, minimize=f"combo-{2 * TRAFFIC}", seed=seed, inplace=True)
    return min(tree, grow_tree(tree.network, _pairs(moved.get_ssa_path(), len(tree.path) + 1)), key=Tree.work)


@functools.lru_cache(maxsize=512)
def find_tree(network: Network, hints: tuple[Order, ...] = (), uses: float = 1, max_work: float = MAX_WORK) -> Tree:
    """A cheap tree. The search goes on while it costs much less than `uses` contractions would.

    `hints` are orders of the tensors to try as well: on a lattice, a plain sweep is hard to beat. The caller has
    another way past `max_work`, so no search is worth more.
    """
    count = len(network.inputs)
    best = first = min((grow_tree(network, in_order(order)) for order in (*hints, range(count))), key=Tree.work)

    def worth(effort: float) -> bool:
        work = uses * (best.work() - STEP_WORK * len(best.path))
        return min(work, max_work) > 5 * effort and (
            (best is first and not hints) or work < max_work * (100 if hints else HOPELESS)
        )

    if count < 3 or not worth(count * SEARCH_WORK):
        return best
    from cotengra.pathfinders.path_basic import RandomGreedyOptimizer, optimize_optimal

    if count <= OPTIMAL_UP_TO:
        return grow_tree(network, _pairs(optimize_optimal(*_problem(network), use_ssa=True), count))
    for trials in (1, 4, 16, 64):
        stop_if_asked()
        if not worth(trials * count * SEARCH_WORK):
            break
        search = RandomGreedyOptimizer(max_repeats=trials, seed=trials, parallel=False, accel=False)
        best = min(best, grow_tree(network, _pairs(search.ssa_path(*_problem(network)), count)), key=Tree.work)
    for seed in range(ANNEALINGS):
        best = _annealed(best, seed) if worth((seed + 1) * count * ANNEAL_WORK) else best
    return _polished(best) if worth(min(count, 64) * POLISH_WORK) else best


def find_slices(
    tree: Tree,
    bytes_needed: Callable[[Tree], float],
    budget: int,
    reorder: bool = True,
    max_work: float = MAX_WORK,
    at_least: int = 1,
) -> tuple[Tree, Order]:
    """Legs to fix, one value at a time, so that the work fits the budget, and the tree for what is left of it."""
    sliced: Order = ()
    slices = 1
    while True:
        needed, work = bytes_needed(tree), slices * tree.work()
        if work > max_work:
            raise TooLargeError(
                f"within {show_bytes(budget)} of memory it takes over {min(work, 1e300):.0e} multiplications"
            )
        if needed <= budget and slices >= at_least:
            return tree, sliced
        network = tree.network
        options = {
            leg: grow_tree(
                replace(network, inputs=tuple(tuple(own for own in legs if own != leg) for legs in network.inputs)),
                tree.path,
            )
            for legs in sorted(tree.legs, key=tree.entries)[-3:]
            for leg in sorted(legs.difference(network.output))
        }
        if not options and needed <= budget:
            return tree, sliced
        if not options:
            raise TooLargeError(f"it needs {show_bytes(needed)}, over the budget of {show_bytes(budget)}")
        leg = min(
            options,
            key=lambda leg: network.sizes[leg] * options[leg].work() * sum(map(tree.entries, options[leg].legs)),
        )
        tree, sliced, slices = options[leg], (*sliced, leg), slices * network.sizes[leg]
        if reorder and len(tree.path) > 2 and slices * tree.work() > min(len(tree.path), 64) * POLISH_WORK / 4:
            tree = _polished(tree)
