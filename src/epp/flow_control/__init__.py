"""The queue in front of the scheduler. It holds a request while the endpoints that could serve it are saturated.

The router knows it only as a `core.queue.Queue`. Start with `control`.
"""
