# EvoCL's ViT variant on DomainNet; give data.source=PATH
data: {source: domainnet}
scenario: {tasks: 6, class_order: shuffled}
method:
  name: evocl
  selection: truncation
  pretrained: vit_small_patch16_224.dino
  backbone: insert
  widths: [16]
  latent: 384
  train: {epochs: 200, optimizer: sgd, lr: 0.1, weight_decay: 5e-4}
  epochs: 200
  round: 500
  chunk: 144
  mutation: {sigma: 1e-4, final: 0.1, first_layer: 1, head: 100, adapter: 1, rank: 0, steer: false, head_only: 0.1}
  probes: {clusters: 0}
  buffer: 128
  alpha: 100
  refit: false
