"""Finds and changes a model's name in a request target: `/v1/realtime?model=NAME`, `/v2/models/NAME/infer`."""

import re
from urllib.parse import quote, unquote, unquote_plus

# OpenAI's form has nothing after the name, which may hold slashes. In Triton's, an action follows it.
_IN_PATH = re.compile(r"[^?#]*?(?:/v1/models/([^?#]+?)/?(?:[?#]|$)|/v2/models/([^/?#]+))")
_IN_QUERY = re.compile(r"[^?#]*\?(?:[^#]*&)?model=([^&#]*)")
_MAX_TARGET_CHARS = 8192


def model_in(target: str, *, query: bool) -> str:
    """The model that the path names, or else the query if `query` is set. Empty if there is none."""
    if "model" not in target or len(target) > _MAX_TARGET_CHARS:
        return ""
    if found := _IN_PATH.match(target):
        return unquote(found[1] or found[2])
    return unquote_plus(found[1]) if query and (found := _IN_QUERY.match(target)) else ""


def with_model(target: str, name: str) -> str:
    """The target, with another name in place of the one that `model_in` found."""
    found = _IN_PATH.match(target) or _IN_QUERY.match(target)
    assert found is not None
    start, end = found.span(found.lastindex or 0)
    return target[:start] + quote(name, safe="/" if found.lastindex == 1 else "") + target[end:]
