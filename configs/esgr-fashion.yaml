# ESGR on Fashion-MNIST in 5 tasks
data: {source: fashion-mnist}
method:
  name: esgr
  widths: [16, 32]
  per_class: 2000
