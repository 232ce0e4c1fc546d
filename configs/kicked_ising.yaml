# A kicked Ising circuit on a heavy-hex lattice, with the derivative of its mean Z by the kick's angle.
parameters: {kick: 0.6}
lattice: {kind: heavy_hex, size: [3, 3], trim: true}
model: {kind: custom, terms: {op: Z, at: sites}}
state: {start: up}
stages:
  - method: circuit
    gates:
      - {gate: rx, at: sites, angle: kick}
      - {gate: rzz, at: bonds, angle: -pi/2}
    repeat: 2
measure:
  observables: [gradient]
