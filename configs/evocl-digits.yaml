# EvoCL on the bundled digits: a first run, offline
data: {source: digits}
method:
  name: evocl
  widths: [128]
  latent: 32
  train: {epochs: 20}
  generations: 150
  probes: {draws: 4000}
