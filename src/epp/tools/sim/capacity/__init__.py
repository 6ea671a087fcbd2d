"""How many replicas recorded traffic needs.

`windows.py` finds the busiest parts of a trace. `replay.py` plays one through an engine model, with each request on
the endpoint that really served it, and `calibration.py` adjusts the model until those times match the recorded ones.
`planning.py` then puts the real router in front of pools of that model, and searches for the smallest that will do.
"""
