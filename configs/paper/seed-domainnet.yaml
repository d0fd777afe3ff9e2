# SEED as published: DomainNet in 12 tasks
data: {source: domainnet, image_size: 224}
scenario: {tasks: 12, class_order: shuffled}
method:
  name: seed
  backbone: resnet18
  experts: 5
  train:
    {epochs: 200, optimizer: sgd, lr: 0.05, schedule: steps, milestones: [60, 120, 160], weight_decay: 5e-4, clip: 1,
     batch_size: 128, augment: [resized_crop, flip, policy, cutout]}
  finetune:
    {epochs: 100, optimizer: sgd, lr: 0.05, schedule: steps, milestones: [30, 60, 80], weight_decay: 0, clip: 1,
     batch_size: 128, augment: [resized_crop, flip, policy, cutout]}
  start: copy
  alpha: 0.99
  temperature: 3
  shrinkage: 0
  carry: false
