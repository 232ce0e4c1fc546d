# The lowest PEPS of bond size 4 for the 4x4 Heisenberg model. Add `--set state.kind=dense` for the exact energy.
lattice: {kind: square, size: [4, 4]}
model: {kind: heisenberg}
stages:
  - {method: ground_state, bond_dim: 4, max_seconds: 5}
measure:
  observables: [Sz Sz]
