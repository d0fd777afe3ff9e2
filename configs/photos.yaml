# Your own images, as one task: give data.source=FOLDER, then keep teaching it with `distcl update`
data:
  image_size: 224  # 112 is four times as fast, and several points worse
  learn_held_out: true
scenario: {tasks: 1}
method:
  name: lda
  pretrained: vit_small_patch14_dinov2.lvd142m
  features: tokens
