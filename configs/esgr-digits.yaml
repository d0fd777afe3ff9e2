# ESGR on the bundled digits, offline
data: {source: digits}
method:
  name: esgr
  backbone: mlp
  train: {epochs: 10, batch_size: 64}
  exemplars: 100
  generator: {width: 64, iterations: 300}
