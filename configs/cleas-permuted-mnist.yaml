# CLEAS on permuted MNIST in 10 tasks
data: {source: mnist}
scenario: {kind: permuted, tasks: 10}
method: {name: cleas}
