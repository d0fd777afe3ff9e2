# Based on KC-EMA, on the bundled digits: a base set and 4 phases, offline
data: {source: digits}
scenario: {kind: instance}
method: {name: kcema}
