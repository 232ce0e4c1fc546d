"""The exact environment: the whole network of kets and bras, contracted along a tree."""

import contextlib
import math
from dataclasses import dataclass, replace

import numpy as np

from tnsim.engine import Tensor, compile_network, finite, squeeze, to_host
from tnsim.engine.paths import Network, find_tree
from tnsim.engine.variants import Change, Changes, Node, VariantPlan, contract_variants, plan_variants
from tnsim.errors import ZeroStateError
from tnsim.model.ordering import sweeps_of
from tnsim.model.readings import Questions, Reading
from tnsim.model.sites import ANCILLA
from tnsim.model.starts import unit_vectors
from tnsim.peps.answers import Answers
from tnsim.peps.kets import Kets, Pair, density_legs
from tnsim.peps.state import PHYS, Peps

CANCELLED = -32.0  # the log of the smallest squared norm that a site, or a sum of slices, can tell from rounding noise
USUAL_NOISE, NOISE_MARGIN, LOUD_NOISE = 1e-13, 10.0, 1e-6
USUAL_IN_SINGLE = 1e-5  # as rounding there is 5e8 times as coarse, this is well under USUAL_NOISE
ODD_FACTOR = 0.9876543  # on a tensor, it changes every rounding


def rounding_noise(gap: float) -> tuple[float, tuple[str, ...]]:
    """From the relative gap between two routes to the norm: the error of all values, and any warning."""
    noise = float(NOISE_MARGIN * gap * (gap > USUAL_NOISE))
    doubt = "this state's terms cancel so far that rounding spoils its contraction. Try a shorter time, or an MPS"
    return noise, (doubt,) * (noise > LOUD_NOISE)


@dataclass(frozen=True, eq=False)
class ExactContraction:
    kets: Kets
    questions: Questions
    nodes: list[Node]
    replacements: dict[Change, Node]
    variants: list[Changes]
    plan: VariantPlan

    def answers(self) -> Answers:
        log_scale, value, found = contract_variants(self.plan, self.nodes, self.replacements, self.variants)
        size, count = abs(finite(value.constant().numpy(), "the norm").item()), len(self.questions.places)
        if not size > math.exp(CANCELLED):
            raise ZeroStateError
        log_norm = self.kets.log_scale + (log_scale + math.log(size)) / 2
        return Answers(dict(enumerate(found[:count])), dict(enumerate(own / value for own in found[count:])), log_norm)

    def read(self) -> Reading:
        """Each density's trace is the norm by another route, which shows how far cancellation magnifies rounding."""
        answers, places = self.answers(), self.questions.places
        densities = to_host([(answers.densities[n], density_legs(place)) for n, place in enumerate(places)])
        traces = np.array([np.trace(own.reshape(math.isqrt(own.size), -1)) for own in densities])
        gap = float(np.abs(traces / traces[:1] - 1).max(initial=0))
        if len(places) < 2 and self.kets.bras is None:  # an overlap may rightly cancel to nothing
            gap = self._gap_to_another_rounding(answers.log_norm)
        values, (noise, doubts) = answers.values(self.questions), rounding_noise(gap)
        return Reading("exact", answers.log_norm, values, noise, spread=noise * self.questions.bounds, warnings=doubts)

    def _gap_to_another_rounding(self, log_norm: float) -> float:
        """Single precision is the cheaper route, and settles it unless terms cancel."""

        def gap(nodes: list[Node]) -> float:
            return 2 * abs(replace(self, nodes=nodes).answers().log_norm - log_norm)

        with contextlib.suppress(ZeroStateError):
            if gap([tuple([t.rounded(single=True) for t in node]) for node in self.nodes]) < USUAL_IN_SINGLE:
                return 0.0
        usual = 1e-14 * (abs(log_norm) + len(self.nodes))
        return max(gap([(ket * ODD_FACTOR, bra * (1 / ODD_FACTOR)) for ket, bra in self.nodes]) - usual, 0)


def plan_exact(kets: Kets, questions: Questions, max_work: float, repeats: float = 1) -> ExactContraction:
    """Raises `TooLargeError` if the contraction cannot be done."""

    def node(pair: Pair) -> Node:
        return tuple(map(squeeze, pair))

    replacements: dict[Change, Node] = {
        (site, -1): node(kets.opened(site)) for site in sorted({site for place in questions.places for site in place})
    }
    variants: list[Changes] = [frozenset((site, -1) for site in place) for place in questions.places]
    operators: dict[bytes, int] = {}  # strings share the work on an operator that they have in common
    for string in questions.strings:
        names = {
            site: operators.setdefault(op.astype(complex).tobytes(), len(operators)) for site, op in string.items()
        }
        replacements |= {(site, names[site]): node(pair) for site, pair in kets.acted_on(string).items()}
        variants.append(frozenset(names.items()))
    nodes = list(map(node, kets.pairs))
    plan = plan_variants(nodes, replacements, variants, sweeps_of(kets.lattice), max_work, repeats)
    return ExactContraction(kets, questions, nodes, replacements, variants, plan)


def product_reading(state: Peps, questions: Questions) -> Reading:
    """A state whose bonds all have size 1 is one vector a site."""
    tensors, weights = state.arrays()
    vectors, log_norm = unit_vectors(np.array([array.reshape(-1) for array in tensors]))
    vectors = vectors.reshape(len(vectors), state.site.dim, -1)  # the last axis is any ancilla's
    rho = vectors @ vectors.conj().mT
    a, b = state.lattice.bonds[questions.bonds, :2].T
    densities = [*rho[questions.sites], *np.einsum("npq,nrs->nprqs", rho[a], rho[b])]
    strings = [
        math.prod(np.trace(rho[site % len(rho)] @ op) for site, op in string.items()) for string in questions.strings
    ]
    return Reading(
        "exact",
        state.log_scale + log_norm + float(np.log(weights).sum()),
        questions.values(densities, strings),
        correlation_length=lambda: 0.0,
    )


def _single_layer(kets: Kets) -> list[Tensor]:
    return [t.rename({PHYS: (PHYS, site), ANCILLA: (ANCILLA, site)}) for site, t in enumerate(kets.tensors)]


def vector_work(kets: Kets) -> float:
    """About the multiplications that `state_vector` takes."""
    bonds, sites = len(kets.dims), range(kets.lattice.sites)
    inputs = tuple((*own, bonds + site) for site, own in enumerate(kets.lattice.incident))
    sizes = (*kets.dims, *[t.size(PHYS) * t.sizes.get(ANCILLA, 1) for t in kets.tensors])
    return find_tree(Network(inputs, sizes, tuple(bonds + site for site in sites))).work()


def state_vector(kets: Kets, uses: float = 1) -> tuple[Tensor, float]:
    """The amplitudes and their log scale. A leg is named by its site's number, and an ancilla's (ANCILLA, site)."""
    legs = [(PHYS, site) for site in range(kets.lattice.sites)]
    layer, ancillas = _single_layer(kets), [(ANCILLA, leg[1]) for leg in legs if ANCILLA in kets.tensors[0].legs]
    vector, log_scale = compile_network(*layer, output=legs + ancillas, uses=uses).scaled(*layer)
    return vector.rename({leg: leg[1] for leg in legs}), kets.log_scale + log_scale
