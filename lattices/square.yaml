vectors: [[1, 0], [0, 1]]
sites: [[0, 0]]
bonds:
  - {label: x, sites: [0, 0], cell: [1, 0]}
  - {label: y, sites: [0, 0], cell: [0, 1]}
