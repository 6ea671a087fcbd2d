"""Parameter types, checks and type names that several built-in plugins share."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from epp.plugin import Context

Fraction = Annotated[float, Field(ge=0, le=1)]


def _header_name(text: str) -> str:
    if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]*", name := text.strip().lower(), re.ASCII):
        raise ValueError(f"{text!r} is not a header name; use letters, digits and dashes")
    return name


HeaderName = Annotated[str, AfterValidator(_header_name)]

PREFIX_PRODUCER = "approx-prefix-cache-producer"
PRECISE_PRODUCER = "precise-prefix-cache-producer"
PRECISE_SCORER = "precise-prefix-cache-scorer"
MEDIA_PRODUCER = "mm-embeddings-cache-producer"
LATENCY_PRODUCER = "predicted-latency-producer"
LOAD_PRODUCER = "inflight-load-producer"

PEER = object()
"""The key in `Request.state` of the pod that a split request's first profile picked, for the second to see."""


def existing_profile(context: Context, name: str, what: str) -> str:
    """Returns `name` if a profile has it, and raises otherwise. `what` names the parameter in the error."""
    if name not in context.profiles:
        raise ValueError(
            f"{what} is {name!r}, and no profile has that name; choose from {', '.join(context.profiles)}"
        )
    return name
