"""A closed network, and many copies of it in which a few nodes are replaced, for little more than one contraction.

One pass up the tree gives each branch's value, and one pass down gives its environment. A variant then redoes
only the branches that hold its replaced nodes, up to the one that holds them all:

              environment
                   |
                 [ * ]
                /     \\
             [ * ]   [ * ]        * redone; the others are reused
             /   \\   /   \\
            a*    b c     d*
"""

import functools
import math
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

from tnsim.engine.contraction import log_product, merge
from tnsim.engine.layout import Order
from tnsim.engine.limits import resources, stop_if_asked
from tnsim.engine.paths import Network, Path, Tree, find_slices, find_tree
from tnsim.engine.slices import Part, least_slices, sliced_view, sum_slices
from tnsim.engine.tensors import Leg, Tensor, normalise

Node = tuple[Tensor, ...]  # tensors that enter together, such as a site's ket and bra; each of norm about 1
Change = tuple[int, Hashable]  # a node's number, and the name of its replacement
Changes = frozenset[Change]  # those of one variant


@dataclass(frozen=True)
class VariantPlan:
    tree: Tree
    sliced: dict[Leg, int]
    carried: list[tuple[Changes, ...]]  # for each branch, its changed values that are needed further up
    closed: list[Order]  # for each branch, the variants that end there
    work: float  # multiplications in all, or their equal in time
    memory: float  # bytes


def _outer_legs(node: Node) -> dict[Leg, int]:
    sizes: dict[Leg, int] = {}
    for t in node:
        for leg, size in zip(t.legs, t.data.shape):
            if sizes.pop(leg, None) is None:
                sizes[leg] = size
    return sizes


def _network(nodes: Sequence[Node]) -> tuple[Network, list[Leg]]:
    """The graph of the nodes, and the name of each of its legs."""
    outer = [_outer_legs(node) for node in nodes]
    sizes = {leg: size for legs in outer for leg, size in legs.items()}
    numbers = {leg: number for number, leg in enumerate(sizes)}
    return Network(tuple(tuple(numbers[leg] for leg in legs) for legs in outer), tuple(sizes.values())), list(sizes)


def _schedule(path: Path, variants: Sequence[Changes]) -> tuple[list[tuple[Changes, ...]], list[Order]]:
    """`carried` and `closed` of a plan. Variants end above a node, whose own environment can be vast."""
    count = len(path) + 1
    waiting: list[dict[int, Changes]] = [{} for _ in range(count)]
    for number, variant in enumerate(variants):
        for change in variant:
            waiting[change[0]][number] = frozenset([change])
    closed: list[Order] = [() if count > 1 else tuple(range(len(variants)))] * count
    for pair in path:
        a, b = (waiting[child] for child in pair)
        both = {**a, **b, **{number: a[number] | b[number] for number in a.keys() & b.keys()}}
        closed.append(tuple(sorted(number for number, changes in both.items() if changes == variants[number])))
        waiting.append({number: changes for number, changes in both.items() if changes != variants[number]})
    return [tuple(dict.fromkeys(own.values())) for own in waiting], closed


def plan_variants(
    nodes: Sequence[Node],
    replacements: Mapping[Change, Node],
    variants: Sequence[Changes],
    hints: tuple[Order, ...],
    max_work: float,
    repeats: float = 1,
) -> VariantPlan:
    """Find the tree and the slices. Raises `TooLargeError` if the memory budget makes it far more than `max_work`.

    The search goes on for as long as `repeats` contractions on these shapes are worth.
    """
    network, names = _network(nodes)
    growth = {
        change: math.prod(_outer_legs(node).values()) // math.prod(_outer_legs(nodes[change[0]]).values())
        for change, node in replacements.items()
    }
    width = 16 if any(t.is_complex for node in (*nodes, *replacements.values()) for t in node) else 8
    count, opened = len(nodes), max(growth.values(), default=1)

    @functools.cache
    def schedule(path: Path) -> tuple[list[tuple[Changes, ...]], list[Order]]:
        return _schedule(path, variants)

    def copies(carried: Sequence[Sequence[Changes]]) -> list[int]:
        return [sum(math.prod(growth[change] for change in changes) for changes in held) for held in carried]

    def bytes_needed(tree: Tree) -> float:
        # A node's tensors enter one by one, so its outer legs never belong to one array.
        held = [tree.entries(legs) * (branch >= count) for branch, legs in enumerate(tree.legs)]
        extra = [size * own for size, own in zip(held, copies(schedule(tree.path)[0]))]
        steps = [
            extra[a] + extra[b] + extra[branch] + 2 * opened * max(held[a], held[b], held[branch])
            for branch, (a, b) in enumerate(tree.path, count)
        ]
        return width * (max(steps, default=0) + 2 * sum(held) * bool(variants))

    uses, likely = (10, 40) if variants else (1, 1)  # what all the variants cost, in contractions: at least, and often
    tree = find_tree(network, hints, likely * repeats, max_work * repeats)
    tree, sliced = find_slices(
        tree, bytes_needed, resources().memory, max_work=max_work / uses, at_least=least_slices(uses * tree.work())
    )
    carried, closed = schedule(tree.path)
    passes = [1 + bool(variants) * (2 + own + 2 * len(ends)) for own, ends in zip(copies(carried), closed)][count:]
    work = tree.entries(sliced) * sum(own * times for own, times in zip(tree.step_work, passes))
    return VariantPlan(
        tree, {names[leg]: network.sizes[leg] for leg in sliced}, carried, closed, work, bytes_needed(tree)
    )


def _merged(*parts: Node) -> Tensor:
    return merge(*[t for part in parts for t in part])


def _one_slice(
    plan: VariantPlan,
    nodes: Sequence[Node],
    replacements: Mapping[Change, Node],
    variants: Sequence[Changes],
    fixed: dict[Leg, int],
) -> Part:
    if fixed:
        nodes = [tuple([sliced_view(t, fixed) for t in node]) for node in nodes]
        replacements = {key: tuple([sliced_view(t, fixed) for t in node]) for key, node in replacements.items()}
    count, steps = len(nodes), list(enumerate(plan.tree.path, len(nodes)))
    up: list[Node] = list(nodes)
    factors: dict[int, Tensor] = {}
    for branch, (a, b) in steps:
        stop_if_asked()
        value, factors[branch] = normalise(_merged(up[a], up[b]))
        up.append((value,))
        if not variants:
            up[a] = up[b] = ()
    root = _merged(up[-1])

    around: dict[int, Node] = {len(up) - 1: ()}
    for branch, (a, b) in reversed(steps) if variants else ():
        stop_if_asked()
        for child, sibling in ((a, b), (b, a)):
            if child >= count:
                around[child] = (_merged(around[branch], up[sibling]) / factors[branch],)

    changed: dict[int, dict[Changes, Node]] = {}
    results: dict[int, Tensor] = {}
    for branch in range(len(up) if variants else 0):
        stop_if_asked()
        environment = around.pop(branch, ())
        if branch < count:
            changed[branch] = {changes: replacements[min(changes)] for changes in plan.carried[branch]}
            for number in plan.closed[branch]:
                results[number] = _merged(environment, replacements[min(variants[number])])
            continue
        a, b = plan.tree.path[branch - count]
        left, right = changed.pop(a), changed.pop(b)
        on_left = frozenset().union(*left)
        left[frozenset()], right[frozenset()] = up[a], up[b]
        changed[branch] = {
            changes: (_merged(left[changes & on_left], right[changes - on_left]) / factors[branch],)
            for changes in plan.carried[branch]
        }
        for number in plan.closed[branch]:
            changes = variants[number]
            results[number] = _merged(environment, left[changes & on_left], right[changes - on_left]) / factors[branch]

    log_scale = log_product(root.device, [factor.data for factor in factors.values()])
    return log_scale, [root, *[results[number] for number in range(len(variants))]]


def contract_variants(
    plan: VariantPlan, nodes: Sequence[Node], replacements: Mapping[Change, Node], variants: Sequence[Changes]
) -> tuple[float, Tensor, list[Tensor]]:
    """A log scale, and on that scale the network's value and each variant's."""
    log_scale, (value, *sums) = sum_slices(
        functools.partial(_one_slice, plan, nodes, replacements, variants), plan.sliced
    )
    return log_scale, value, sums
