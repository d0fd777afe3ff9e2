# RanPAC on CIFAR-100 in 10 tasks, without adapters; method.trainable=adaptformer adds them
data: {source: cifar100, validation: 0, fit: stretch}
scenario: {tasks: 10, class_order: icarl}
method:
  name: ranpac
  pretrained: vit_base_patch16_224.augreg_in21k
