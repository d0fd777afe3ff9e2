# DS-AL on the bundled digits, offline
data: {source: digits}
method:
  name: dsal
  train: {epochs: 20}
