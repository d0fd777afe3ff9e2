# The lower bound on the bundled digits, offline
data: {source: digits}
method: {name: finetune}
