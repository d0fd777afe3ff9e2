# DGR on Fashion-MNIST in 5 tasks
data: {source: fashion-mnist}
method:
  name: dgr
  widths: [16, 32]
  per_class: 2000
