# The hexagonal lattice (sites 0 and 1), with a site in the middle of each x, y and z bond (2, 3 and 4).
vectors: [[3.4641016151377544, 0], [1.7320508075688772, 3]]
sites: [[0, 0], [1.7320508075688772, 1], [-0.8660254037844386, 0.5], [0, -1], [0.8660254037844386, 0.5]]
bonds:
  - {label: x, sites: [0, 2], cell: [0, 0]}
  - {label: x, sites: [2, 1], cell: [-1, 0]}
  - {label: y, sites: [0, 3], cell: [0, 0]}
  - {label: y, sites: [3, 1], cell: [0, -1]}
  - {label: z, sites: [0, 4], cell: [0, 0]}
  - {label: z, sites: [4, 1], cell: [0, 0]}
