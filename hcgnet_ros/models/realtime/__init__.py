"""The `realtime` architecture, which the `sensor` weights use.

Stored weights depend on its tensor keys, on the field order of its output tuples, and on the order of its modules.
"""
