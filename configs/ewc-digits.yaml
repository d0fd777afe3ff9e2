# EWC on the bundled digits, offline
data: {source: digits}
method:
  name: ewc
  train: {epochs: 20}
