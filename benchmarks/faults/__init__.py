"""Injects faults into runs on three real nodes, and compares the weights with undisturbed runs'.

    tests/bin/ray-lab 2 python -m benchmarks.faults [check]

Each of the four methods gets 50 faults, in a seeded order; methods whose result is stored are skipped. It needs root.
With `check`, the methods share one fault of each kind, the outage is short, and nothing is published.
"""
