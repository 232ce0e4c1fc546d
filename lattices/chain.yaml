# A unit cell: `vectors` repeat it, `sites` are positions in it, and each bond goes
# from a site of this cell to a site of the cell that is `cell` steps away.
vectors: [[1, 0]]
sites: [[0, 0]]
bonds:
  - {label: x, sites: [0, 0], cell: [1]}
