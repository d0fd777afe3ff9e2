# Your own images, as one task: give data.source=FOLDER, then keep teaching it with `distcl update`
data: {image_size: 112}  # 224 is a few points better, and over 4 times slower
scenario: {tasks: 1}
method:
  name: fecam
  pretrained: vit_small_patch14_dinov2.lvd142m
  covariance: common
  power: 1
  shrink_rest: 0
