# Based on KC-EMA, on Fashion-MNIST: a base set and 10 phases
data: {source: fashion-mnist}
scenario: {kind: instance, tasks: 11}
method: {name: kcema}
