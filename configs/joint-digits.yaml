# The upper bound on the bundled digits, offline
data: {source: digits}
method: {name: joint}
