# RanPAC on the bundled digits, offline
data: {source: digits}
method:
  name: ranpac
  expansion: 1024
  train: {epochs: 1, optimizer: adam, lr: 1e-3}
