"""The running picker: `wiring` builds its components from the options, and `main` serves them."""

from epp.app.main import serve

__all__ = ["serve"]
