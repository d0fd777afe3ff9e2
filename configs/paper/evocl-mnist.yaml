# EvoCL as on the poster: MNIST in 5 tasks, a 3-layer MLP
data: {source: mnist}
method:
  name: evocl
  selection: truncation
  widths: [128, 64]
  latent: 32
  train:
    {epochs: 100, batch_size: 256, optimizer: sgd, lr: 0.1, weight_decay: 1e-4, schedule: steps,
     milestones: [30, 60, 90]}
  epochs: 200
  round: 500
  chunk: 144
  mutation:
    {sigma: 1e-4, final: 0.1, first_layer: 1, head: 100, adapter: 1, rank: 0, steer: false, head_only: 0.1,
     head_only_boost: 10}
  probes: {clusters: 0}
  buffer: 128
  alpha: 100
  weight_penalty: 1e-4
  refit: false
