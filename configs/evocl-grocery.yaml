# EvoCL's ViT variant on the Grocery Store photos in 9 tasks; give data.source=PATH
data: {source: grocery}
scenario: {tasks: 9, class_order: shuffled}
method:
  name: evocl
  pretrained: vit_small_patch16_224.dino
  backbone: insert
  widths: [16]
  latent: 384
  offspring: 48
  generations: 100
  probes: {clusters: 1, shared_rank: 384, draws: 8000, jitter: 0.5, mirrored: true}
  head_penalty: 3e-3
