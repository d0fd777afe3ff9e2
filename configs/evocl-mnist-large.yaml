# EvoCL on MNIST in 5 tasks, with a larger population, more generations and richer probes
data: {source: mnist}
method:
  name: evocl
  offspring: 592  # as many as the layers' outputs can use on one batch
  generations: 1200
  round: 25
  probes: {clusters: 24, rank: 30, draws: 150000}
