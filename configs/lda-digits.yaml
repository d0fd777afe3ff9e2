# Linear discriminant analysis on the bundled digits, offline
data: {source: digits}
method:
  name: lda
  train: {epochs: 1, lr: 1e-3}
