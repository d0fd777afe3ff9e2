# `photos` with a ViT-B, which is four times the work: for a GPU
data:
  image_size: 224
  learn_held_out: true
scenario: {tasks: 1}
method:
  name: lda
  pretrained: vit_base_patch14_dinov2.lvd142m
  features: tokens
