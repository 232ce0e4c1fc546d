# state.h5 is this run, stopped partway. Every later version must resume it.
lattice: {kind: hexagonal, size: [2, 2]}
model: {kind: heisenberg, hx: 0.2}
state: {start: neel}
stages:
  - {method: imaginary_time, time: 1, dt: 0.1, bond_dim: 2}
measure: {every: 2}
