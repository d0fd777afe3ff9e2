# EvoCL on Fashion-MNIST in 5 tasks
data: {source: fashion-mnist}
method: {name: evocl}
