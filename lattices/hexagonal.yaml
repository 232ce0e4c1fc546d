# Bonds have length 1.
vectors: [[1.7320508075688772, 0], [0.8660254037844386, 1.5]]
sites: [[0, 0], [0.8660254037844386, 0.5]]
bonds:
  - {label: x, sites: [0, 1], cell: [-1, 0]}
  - {label: y, sites: [0, 1], cell: [0, -1]}
  - {label: z, sites: [0, 1], cell: [0, 0]}
