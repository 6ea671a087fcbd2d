"""The phases of an exchange, and the moves between them.

The usual path is NEW, UPLOADING, READING, PLACED, ECHOING, FORWARDED, RESPONDING, ENDED. For a small
body, READING to FORWARDED all happen in one step, once `arrivals.py` lets it start. For a large one, or a
queued one, other streams' messages and this stream's own can arrive in between.
"""

from enum import IntEnum, auto


class Phase(IntEnum):
    NEW = auto()
    """The request's headers have not come."""
    UPLOADING = auto()
    """The request's body is arriving."""
    READING = auto()
    """The whole request is here, and is being parsed."""
    QUEUED = auto()
    """It waits in the flow-control queue."""
    PLACED = auto()
    """The router has booked or refused it, and the proxy has not been told."""
    ECHOING = auto()
    """The proxy has the destination, and is being given the body back."""
    FORWARDED = auto()
    """The proxy has the whole request."""
    RESPONDING = auto()
    """The response is passing through."""
    ENDED = auto()
    """Nothing is held any more, and messages are ignored."""


# The proxy may answer the client itself at any moment, and the stream may end at any moment.
_ALWAYS = (Phase.RESPONDING, Phase.ENDED)

TRANSITIONS: dict[Phase, tuple[Phase, ...]] = {
    Phase.NEW: (Phase.UPLOADING, Phase.READING, *_ALWAYS),
    Phase.UPLOADING: (Phase.READING, *_ALWAYS),
    Phase.READING: (Phase.QUEUED, Phase.PLACED, *_ALWAYS),
    Phase.QUEUED: (Phase.PLACED, *_ALWAYS),
    Phase.PLACED: (Phase.ECHOING, Phase.FORWARDED, *_ALWAYS),
    Phase.ECHOING: (Phase.FORWARDED, *_ALWAYS),
    Phase.FORWARDED: _ALWAYS,
    Phase.RESPONDING: (Phase.ENDED,),
    Phase.ENDED: (),
}

WORKING = (Phase.READING, Phase.PLACED, Phase.ECHOING)
"""The phases in which the picker itself has work to do, rather than waiting for the proxy or the queue."""
