# iCaRL on the bundled digits, offline
data: {source: digits}
method:
  name: icarl
  backbone: mlp
  train: {epochs: 10, batch_size: 64}
  exemplars: 100
