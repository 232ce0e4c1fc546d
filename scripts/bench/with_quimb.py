"""quimb's side of the benchmark. Where it has several ways, each is tried and the fastest counts."""

import contextlib
import functools
import itertools
import math
import time

import cotengra
import numpy as np
import quimb.tensor as qtn
import scipy.linalg
from quimb.tensor.belief_propagation import D2BP

from bench.side import ANGLES, CHIS, DT, STEPS, best, least_chi, once, peak, serve

SPINS = np.array([[[0, 1], [1, 0]], [[0, -1j], [1j, 0]], [[1, 0], [0, -1]]]) / 2
EXCHANGE = sum(np.kron(spin, spin) for spin in SPINS).real


def _mover(request, dtype=float):
    if request.device == "cpu":
        return lambda array: np.asarray(array, dtype=dtype)
    import cupy

    return lambda array: cupy.asarray(array, dtype=dtype)


def _network(inputs, move, power):
    """The state, with this power of each bond's weights in both of its tensors."""
    network = qtn.TensorNetwork()
    for site, (array, bonds) in enumerate(zip(inputs.tensors, inputs.incident)):
        t = qtn.Tensor(array, [f"k{site}", *[f"b{bond}" for bond in bonds]], [f"I{site}"])
        for bond in bonds:
            t.multiply_index_diagonal_(f"b{bond}", inputs.weights[bond] ** power)
        network |= t
    network.apply_to_arrays(move)
    return network.view_as_(
        qtn.TensorNetworkGenVector, sites=range(len(inputs.tensors)), site_ind_id="k{}", site_tag_id="I{}"
    )


def _as_square(network, inputs, size):
    """quimb's boundary methods want a square grid, so the two sites of a hexagonal cell become one."""
    grid = qtn.TensorNetwork()
    for x, y in np.ndindex(*size):
        sites = np.flatnonzero((inputs.cells[:, :2] == (x, y)).all(axis=1))
        t = qtn.tensor_contract(*[network[f"I{site}"] for site in sites]).fuse(
            {f"k{x},{y}": [f"k{site}" for site in sites]}
        )
        grid |= qtn.Tensor(t.data, t.inds, [f"I{x},{y}", f"X{x}", f"Y{y}"])
    ids = {"site_ind_id": "k{},{}", "site_tag_id": "I{},{}", "x_tag_id": "X{}", "y_tag_id": "Y{}"}
    return grid.view_as_(qtn.PEPS, Lx=size[0], Ly=size[1], **ids)


def _grid_terms(inputs):
    """The Heisenberg bonds as terms on the grid. One inside a cell joins a term between cells, and so costs nothing."""
    per_cell = inputs.cells[:, 2].max() + 1
    cell = [tuple(own[:2].tolist()) for own in inputs.cells]
    terms = {tuple(sorted((cell[a], cell[b]))): 0 for a, b in inputs.pairs if cell[a] != cell[b]}
    for pair in inputs.pairs:
        where = next(key for key in terms if {cell[site] for site in pair} <= set(key))
        slots = [where.index(cell[site]) * per_cell + inputs.cells[site, 2] for site in pair]
        for spin in SPINS:
            factors = [spin if slot in slots else np.eye(2) for slot in range(2 * per_cell)]
            terms[where] = terms[where] + functools.reduce(np.kron, factors).real
    return terms


def _sweep(network, gauges, inputs, gate, bond_dim, **options):
    """One gate on each bond. Returns each one's singular values, before quimb normalises them."""
    sizes = []
    for bond in np.argsort(inputs.colours, kind="stable"):
        info = {}
        network.gate_simple_(gate, inputs.pairs[bond], gauges, max_bond=bond_dim, info=info, **options)
        (values,) = [value for key, value in info.items() if key[0] == "singular_values"]
        sizes.append(values)
    return sizes


def simple_update(request, inputs):
    move = _mover(request)
    start, gate = _network(inputs, move, 0), move(scipy.linalg.expm(-DT * EXCHANGE))

    def sweeps():
        network, gauges = start.copy(), {f"b{bond}": move(weights) for bond, weights in enumerate(inputs.weights)}
        for _ in range(3):
            _sweep(network, gauges, inputs, gate, request.bond_dim, cutoff=0.0)
        rows = [gauges[f"b{bond}"].tolist()[: request.bond_dim] for bond in range(len(inputs.pairs))]
        return [row + [0] * (request.bond_dim - len(row)) for row in rows]

    result = best(sweeps)
    return result | {"seconds": result["seconds"] / 3, "peak": peak(sweeps)}


def boundary(request, inputs):
    move, sites = _mover(request), len(inputs.tensors)
    grid = _as_square(_network(inputs, move, 0.5), inputs, request.size)
    terms = {where: move(matrix) for where, matrix in _grid_terms(inputs).items()}

    def energy(chi, method, route):
        return (
            float(grid.compute_local_expectation(terms, max_bond=chi, cutoff=0.0, method=method, route=route)) / sites
        )

    def fastest():
        found = []
        for method in ("sdcr", "src"):
            # A method that needs a much larger chi than the best so far cannot win.
            limits = (max(6, found[0][1][0] / 1.3), found[0][1][0] * 1.2) if found else (6,)
            chi = least_chi(lambda chi, method=method: energy(chi, method, "envs"), request, *limits)
            for way in [(chi, method, route) for route in ("envs", "boundary")] if chi else ():
                found.append((best(lambda way=way: energy(*way), 0)["seconds"], way))
        return min(found)[1]

    way = getattr(request, "way", None) or fastest()
    return best(lambda: energy(*way)) | {
        "peak": peak(lambda: energy(*way)),
        "note": "quimb chi {}, {}, {}".format(*way),
        "chosen": {"way": way},
    }


def exact_energy(request, inputs):
    network = _network(inputs, _mover(request), 0.5)
    terms = dict.fromkeys(map(tuple, inputs.pairs), _mover(request)(EXCHANGE))
    qtn.PEPS.rand(2, 3, 2).compute_local_expectation_exact({((0, 0), (0, 1)): EXCHANGE})  # compiles quimb's kernels

    def energy(optimize):
        return float(network.compute_local_expectation_exact(terms, optimize=optimize))

    ways = {
        "auto": lambda: "auto",
        "16 greedy trials": lambda: cotengra.ReusableRandomGreedyOptimizer(max_repeats=16, parallel=False),
    }
    results = {name: once(lambda way=way: energy(way())) for name, way in ways.items()}
    name = min(results, key=lambda name: results[name]["seconds"])
    return results[name] | {"peak": peak(lambda: energy(ways[name]())), "note": f"quimb {name}"}


def exact_norm(request, inputs):
    network = _network(inputs, _mover(request), 0.5)
    # With a budget, one intermediate may take half of it.
    slicing = {"slicing_reconf_opts": {"target_size": request.memory // 16}} if hasattr(request, "memory") else {}
    search = cotengra.HyperOptimizer(
        minimize="combo", max_repeats=32, reconf_opts={}, parallel=bool(slicing), **slicing
    )
    tree = network.make_norm().contraction_tree(optimize=search, output_inds=())

    def log_norm():
        return math.log(float(network.make_norm().contract(all, optimize=tree, output_inds=()))) / 2

    note = "quimb with a stored tree" + f", in {tree.nslices} slices" * bool(slicing)
    return best(log_norm) | {"peak": peak(log_norm), "note": note}


def growth(request, inputs):
    move = _mover(request)
    gate = move(scipy.linalg.expm(-DT * EXCHANGE))

    def run(chi):
        inputs.weights = [np.ones(1)] * len(inputs.pairs)
        inputs.tensors = [
            np.eye(2)[int(sign < 0)].reshape(2, *[1] * len(own)) for sign, own in zip(inputs.signs, inputs.incident)
        ]
        network, gauges, history, log_scale = _network(inputs, move, 0), {}, [], 0.0
        for _ in range(STEPS):
            sizes = _sweep(network, gauges, inputs, gate, request.bond_dim, cutoff=1e-12, cutoff_mode="rel")
            log_scale += sum(math.log(np.linalg.norm(values)) for values in sizes)
            whole = network.copy()
            whole.gauge_simple_insert(gauges)
            norm = _as_square(whole, inputs, request.size).compute_norm(chi, cutoff=0.0, method="sdcr")
            history.append(log_scale + math.log(float(norm)) / 2)
        return np.array(history)

    # quimb has no error estimate, so it is told the least chi that meets tnsim's tolerance, and that search is free.
    reference, chi = run(24), getattr(request, "chi", None)
    chi = chi or next(chi for chi in CHIS if np.abs(run(chi) - reference).max() <= 1e-6 * len(inputs.signs))
    note = f"quimb chi {chi}, told in advance"
    return once(lambda: run(chi)) | {"peak": peak(lambda: run(chi)), "note": note, "chosen": {"chi": chi}}


def beliefs(request, inputs):
    network = _network(inputs, _mover(request), 0.5)

    def log_norm(**options):
        propagation = D2BP(network, **options)
        propagation.run(tol=1e-8, tol_rolling_diff=0.0)
        mantissa, exponent = propagation.contract(strip_exponent=True)
        return (math.log(abs(float(mantissa))) + float(exponent) * math.log(10)) / 2

    results = [best(lambda diis=diis: log_norm(diis=diis)) for diis in (False, True)]
    return min(results, key=lambda result: result["seconds"]) | {"peak": peak(log_norm)}


def kicked_ising(request, inputs):
    sites = range(len(inputs.tensors))

    def mean_z():
        network = qtn.TN_from_edges_and_fill_fn(
            lambda shape: np.eye(2, dtype=complex)[0].reshape(shape), inputs.pairs, 1, phys_dim=2
        )
        gauges, rx = {}, scipy.linalg.expm(-1j * math.pi / 4 * SPINS[0])
        rzz = scipy.linalg.expm(1j * math.pi * np.kron(SPINS[2], SPINS[2]))
        for _ in range(5):
            for site in sites:
                network.gate_(rx, site, contract=True)
            for pair in inputs.pairs:
                network.gate_simple_(rzz, pair, gauges, max_bond=32, cutoff=1e-12, cutoff_mode="rel")
        terms = {(site,): 2 * SPINS[2] for site in sites}
        return network.compute_local_expectation_cluster(terms, gauges=gauges, max_distance=0).real / len(sites)

    return best(mean_z) | {"peak": peak(mean_z)}


def circuit_gradient(request, inputs):
    import torch

    torch.set_num_threads(1)
    sites, search = range(len(inputs.tensors)), cotengra.ReusableRandomGreedyOptimizer(max_repeats=32, parallel=False)
    bits = 1 - 2 * (np.arange(2 ** len(sites))[:, None] >> np.arange(len(sites))[::-1] & 1)
    diagonal = torch.tensor(-sum(bits[:, a] * bits[:, b] for a, b in inputs.pairs))
    parity = torch.tensor([[1.0, -1], [-1, 1]])
    flip, plus = torch.tensor(2 * SPINS[0] + 0j), torch.ones(2, dtype=torch.complex128) / 2**0.5

    def gradient():
        angles = torch.tensor(ANGLES, requires_grad=True)
        network = qtn.TensorNetwork([qtn.Tensor(plus, [f"k{site}"]) for site in sites])
        for zz, x in angles:
            rzz = torch.diag(torch.exp(-0.5j * zz * parity.double()).reshape(-1))
            rx = torch.cos(x / 2) * torch.eye(2).double() - 1j * torch.sin(x / 2) * flip
            for gate, place in [(rzz, pair) for pair in inputs.pairs] + [(rx, [site]) for site in sites]:
                network.gate_inds_(gate, [f"k{site}" for site in place])
        vector = network.to_dense([f"k{site}" for site in sites], optimize=search)  # far faster than term by term
        (abs(vector.reshape(-1)) ** 2 * diagonal).sum().backward()
        return angles.grad.numpy()

    return best(gradient) | {
        "peak": 0,  # the gauge does not see PyTorch's arrays
        "note": "quimb through one state vector, with a stored path",
    }


class _EnoughError(Exception):
    pass


def minimise(request, inputs):
    """After its simple update: the better of its full update and its optimiser. Each gives up at `patience`."""
    import torch

    torch.set_num_threads(1)
    model, sites, chi = qtn.LocalHam2D(*request.size, H2=EXCHANGE), len(inputs.signs), request.bond_dim**2

    def full_update(state, seen):
        update = qtn.FullUpdate(state, model, chi=2 * chi, compute_energy_final=False, progbar=False)
        for tau in itertools.chain([0.1] * 10, itertools.repeat(0.03)):
            update.evolve(1, tau=tau)
            seen(update.compute_energy() / sites)

    def optimiser(state, seen):
        def loss(state, terms):
            return state.compute_local_expectation(terms, max_bond=chi, cutoff=0.0, normalized=True) / sites

        keys = {"loss_constants": {"terms": model.terms}, "autodiff_backend": "torch", "progbar": False}
        qtn.TNOptimizer(state, loss, callback=lambda own: seen(own.loss_best), **keys).optimize(10**4)

    def timed(method):
        began, energies = time.perf_counter(), []

        def seen(energy):
            energies.append(float(energy))
            if energy <= request.goal or time.perf_counter() - began > request.patience:
                raise _EnoughError

        neel = {(x, y): np.eye(2)[(x + y) % 2] for x, y in np.ndindex(*request.size)}
        start = qtn.SimpleUpdate(
            qtn.PEPS.product_state(neel), model, D=request.bond_dim, compute_energy_final=False, progbar=False
        )
        start.evolve(30, tau=0.1)
        with contextlib.suppress(_EnoughError):
            method(start.state.equalize_norms(1.0), seen)
        note = f"quimb's {method.__name__.replace('_', ' ')}" + ", not there yet" * (min(energies) > request.goal)
        return {"seconds": time.perf_counter() - began, "answer": min(energies), "peak": 0, "note": note}

    return min(map(timed, (full_update, optimiser)), key=lambda own: (max(own["answer"], request.goal), own["seconds"]))


if __name__ == "__main__":
    jobs = (
        simple_update,
        boundary,
        exact_energy,
        exact_norm,
        growth,
        beliefs,
        kicked_ising,
        circuit_gradient,
        minimise,
    )
    serve({job.__name__: job for job in jobs} | {"cluster_update": simple_update})
