# DGR on the bundled digits, offline
data: {source: digits}
method:
  name: dgr
  backbone: mlp
  train: {epochs: 10, batch_size: 64}
  generator: {width: 64, iterations: 500}
