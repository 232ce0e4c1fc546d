vectors: [[1, 0], [0.5, 0.8660254037844386]]
sites: [[0, 0]]
bonds:
  - {label: x, sites: [0, 0], cell: [1, 0]}
  - {label: y, sites: [0, 0], cell: [0, 1]}
  - {label: z, sites: [0, 0], cell: [-1, 1]}
