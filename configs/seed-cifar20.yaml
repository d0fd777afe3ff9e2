# SEED on 20 classes of CIFAR-100 in 5 tasks: a protocol that fits a CPU
data: {source: cifar100, validation: 0}
scenario:
  class_order: [  # the first 20 in iCaRL's order
    road, palm_tree, snake, bicycle, cloud, table, train, rabbit, shrew, skyscraper, lamp, tractor,
    bear, tulip, otter, bottle, crab, squirrel, lion, kangaroo,
  ]
method:
  name: seed
  backbone: resnet32
  experts: 3
  train: {epochs: 10, augment: [crop, flip]}
  finetune: {epochs: 5, augment: [crop, flip]}
