# Bonds have length 1, and are labelled by direction as on the triangular lattice.
vectors: [[2, 0], [1, 1.7320508075688772]]
sites: [[0, 0], [1, 0], [0.5, 0.8660254037844386]]
bonds:
  - {label: x, sites: [0, 1], cell: [0, 0]}
  - {label: y, sites: [0, 2], cell: [0, 0]}
  - {label: z, sites: [1, 2], cell: [0, 0]}
  - {label: x, sites: [1, 0], cell: [1, 0]}
  - {label: y, sites: [2, 0], cell: [0, 1]}
  - {label: z, sites: [2, 1], cell: [-1, 1]}
