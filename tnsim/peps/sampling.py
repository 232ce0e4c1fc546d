"""Samples from a finite PEPS, row by row and many at once (Vieijra et al., PRB 104, 235141).

--o--o--o--       The rows above are drawn already, so they are one layer, with its conjugate.
  ?  .  .         Each site of this row is drawn from its density matrix between them and the boundary below.
==O==O==O==       Both are small, and a sample's weight makes up for that: its true probability over this one.
"""

import itertools
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tnsim.engine import (
    STACK,
    Tensor,
    blas_threads,
    chain,
    chunk_counts,
    fuse,
    log,
    normalise,
    parallel_map,
    qr,
    stop_if_asked,
    svd,
)
from tnsim.model.readings import draw
from tnsim.model.sites import ANCILLA, PHYS
from tnsim.peps.boundary import Boundary, Crossing, arrivals, pass_row
from tnsim.peps.kets import Kets, bra_leg, ket_leg, kets_of
from tnsim.peps.rows import DOWN, UP, Rows, find_rows
from tnsim.peps.state import Peps

AMPLITUDE_CHIS = (2, 4, 8, 16)  # times the bond size


def _chosen(kets: Kets, values: np.ndarray, leg: object) -> Tensor:
    return kets.constant(np.eye(kets.tensors[0].size(PHYS))[values], (STACK, leg))


def _passed(
    kets: Kets, rows: Rows, row: int, top: Sequence[Tensor], samples: np.ndarray, chi: int
) -> tuple[list[Tensor], np.ndarray]:
    """The one layer past a row, and the log of each sample's factor that was taken out of it."""
    sites, emitters = rows.sites[row], dict(rows.cut(row, DOWN))
    held, logs, new = kets.constant(np.ones(len(samples)), (STACK,)), np.zeros(len(samples)), list[Tensor]()
    for site, above in zip(sites, arrivals(rows, row - 1, DOWN, Boundary(tuple(top)), sites)):
        stop_if_asked()
        held, factor = normalise(chain(held, *above, chain(_chosen(kets, samples[:, site], PHYS), kets.tensors[site])))
        logs += log(factor).numpy()
        if site in emitters and len(new) + 1 < len(emitters):
            own = (STACK, ("top", row, len(new)), *emitters[site])
            q, held = qr(held, tuple(leg for leg in held.legs if leg not in own), ("top", row, len(new) + 1))
            new.append(q)
    new += [held] * bool(emitters)
    for number in range(len(new) - 1, 0, -1):
        link = ("top", row, number)
        u, s, v = svd(new[number], tuple(leg for leg in new[number].legs if leg not in (STACK, link)), "kept", chi)
        new[number - 1 : number + 1] = (t.rename({"kept": link}) for t in (chain(new[number - 1], u * s), v))
    return new, logs


def _log_amplitudes(kets: Kets, rows: Rows, samples: np.ndarray, chi: int) -> np.ndarray:
    top, logs = list[Tensor](), np.zeros(len(samples))
    for row in range(len(rows)):
        top, own = _passed(kets, rows, row, top, samples, chi)
        logs += own
    return logs


def _drawn(
    kets: Kets, rows: Rows, bottoms: Sequence[Boundary], count: int, chi: int, random: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Samples, and the log of the probability with which each was drawn."""
    samples, logs, top = np.zeros((count, kets.lattice.sites), dtype=int), np.zeros(count), list[Tensor]()
    for row, sites in enumerate(rows.sites):
        aboves, belows = (
            arrivals(rows, row - way, way, own, sites)
            for way, own in ((DOWN, Boundary(tuple(top))), (UP, bottoms[row]))
        )

        def absorbed(env: Tensor, above: Sequence[Tensor], pair: Sequence[Tensor], below: Sequence[Tensor]) -> Tensor:
            stop_if_asked()
            names = {
                leg: ~leg if isinstance(leg, int) else ("bra", leg) for t in above for leg in t.legs if leg != STACK
            }
            bras = [t.conj().rename(names) for t in above]
            return normalise(chain(env, *above, pair[0], *bras, pair[1], *below))[0]

        ahead = [env := kets.constant(np.ones(count), (STACK,))]
        for site, above, below in list(zip(sites, aboves, belows))[:0:-1]:
            ahead.append(absorbed(ahead[-1], above, kets.pairs[site], below))
        for site, above, below in zip(sites, aboves, belows):
            env, legs = absorbed(env, above, kets.opened(site), below), (ket_leg(site), bra_leg(site))
            weights = np.abs(chain(env, ahead.pop()).numpy((STACK, *legs)).diagonal(axis1=1, axis2=2)) + 1e-200
            samples[:, site] = values = draw(weights, random)
            logs += np.log(weights[np.arange(count), values] / weights.sum(axis=1))
            env = chain(env, *[_chosen(kets, values, leg) for leg in legs])
        top = _passed(kets, rows, row, top, samples, chi)[0]
    return samples, logs


def peps_samples(
    state: Peps, count: int, random: np.random.Generator, enough: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The samples, their weights with mean 1, and the mean error of those, for which `enough` is the aim."""
    kets, rows, size = kets_of(state), find_rows(state.lattice)[0], state.bond_dim
    if state.is_purified:  # the ancillas are drawn too
        groups = [{PHYS: (PHYS, ANCILLA)} | {bond: (bond,) for bond in bonds} for bonds in state.lattice.incident]
        kets = replace(kets, tensors=tuple(map(fuse, kets.tensors, groups)))
    bottoms, below, above, d = [Boundary()], max(2 * size, 4), size + 1, kets.tensors[0].size(PHYS)
    with blas_threads(1):
        for row in range(len(rows) - 1, 0, -1):
            bottoms.append(pass_row(kets, Crossing(rows, row, UP, bottoms[-1]), below))
        counts = chunk_counts(count, min(d * d * above**2 * below * size**4, 2**40), state.device)
        batches = parallel_map(
            lambda job: _drawn(kets, rows, bottoms[::-1], job[0], above, job[1]), zip(counts, random.spawn(len(counts)))
        )
        samples, drawn_with = (np.concatenate(parts) for parts in zip(*batches))

        def weights(chi: int) -> np.ndarray:
            chunks = np.array_split(samples, len(chunk_counts(count, 8 * (chi * size) ** 2 * size, state.device)))
            logs = (
                2 * np.concatenate(parallel_map(lambda own: _log_amplitudes(kets, rows, own, chi), chunks)) - drawn_with
            )
            return (found := np.exp(logs - logs.max())) / found.mean()

        for before, found in itertools.pairwise(weights(size * factor) for factor in AMPLITUDE_CHIS):
            if (error := float(np.abs(found - before).mean())) <= enough:
                break
    return samples // (d // state.site.dim), found, error
