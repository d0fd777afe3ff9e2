# EvoCL's ViT variant on FGVC-Aircraft; give data.source=PATH
data: {source: aircraft}
scenario: {tasks: 10, class_order: shuffled}
method:
  name: evocl
  selection: truncation
  pretrained: vit_small_patch16_224.dino
  backbone: insert
  widths: [16]
  latent: 384
  train:
    {epochs: 200, batch_size: 128, optimizer: sgd, lr: 0.1, weight_decay: 1e-4, schedule: steps,
     milestones: [60, 120, 180]}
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
