"""The verbs. Each checks its input before it imports anything heavy.

A stored run may name a module of its author's. A verb that needs that module imports it only with `trust_code`.
"""
