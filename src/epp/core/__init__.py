"""The router and all that it needs. It does no I/O, and imports no plugin."""
