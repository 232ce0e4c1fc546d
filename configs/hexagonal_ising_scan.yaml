# The transverse-field Ising model on the hexagonal lattice, across its transition.
# Run it with `tnsim run`, under mpirun, or through `tnsim slurm --submit`; then `tnsim plot`.
lattice: {kind: hexagonal, size: [6, 6], trim: true}
model: {kind: ising}
state: {start: up}
stages:
  - {method: imaginary_time, bond_dim: 2, dt: [0.05, 0.02]}
measure:
  observables:
    - {name: magnetisation, op: Z, reduce: abs_mean}
    - {name: transverse, op: X, reduce: mean}
sweep:
  stages.0.bond_dim: [2, 3]
  model.hx: {from: 0.5, to: 3, step: 0.25}
slurm: {time: 00:30:00}
