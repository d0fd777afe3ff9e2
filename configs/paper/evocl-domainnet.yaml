# EvoCL's ViT variant on DomainNet: 6 tasks of 10 classes, each from the next domain
data: {source: domainnet}
scenario:
  tasks: 6
  classes: 60
  class_order: shuffled
  domains: [clipart, infograph, painting, quickdraw, real, sketch]
method:
  name: evocl
  selection: truncation
  pretrained: vit_small_patch16_224.dino
  backbone: inner-insert
  widths: [16]
  latent: 384
  evolve_first_task: true
  epochs: 1000
  batch_size: 32
  round: 500
  chunk: 144
  mutation:
    {sigma: 1e-4, final: 0.1, first_layer: 1, head: 100, adapter: 1, rank: 0, steer: false, head_only: 0.1,
     head_only_boost: 10}
  probes: {clusters: 0}
  buffer: 64
  alpha: 100
  weight_penalty: 1e-4
  refit: false
