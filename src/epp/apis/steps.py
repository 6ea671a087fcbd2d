"""Work on a large body comes in short steps, so that other streams' tokens can pass between them."""

import io
from collections.abc import Generator, Sequence
from typing import TypeVar

T = TypeVar("T")

Steps = Generator[None, None, T]
"""Work that yields wherever it may be paused, and returns a `T`."""

SMALL_BODY = 512 << 10
"""Up to this many bytes, a body is handled in one step."""


def finish(steps: Steps[T]) -> T:
    """Takes all the steps now."""
    try:
        while True:
            next(steps)
    except StopIteration as end:
        result: T = end.value
        return result


def joined(parts: Sequence[bytes | memoryview]) -> Steps[bytes]:
    """Joins the parts. Even copying a large body is slow, since each new page of memory is a page fault."""
    if len(parts) < 2 or sum(map(len, parts)) <= SMALL_BODY:
        return b"".join(parts)
    out, written = io.BytesIO(), 0
    for part in (memoryview(each) for each in parts):
        for start in range(0, len(part), SMALL_BODY):
            written += out.write(part[start : start + SMALL_BODY])
            if written >= SMALL_BODY:
                written = 0
                yield
    return out.getvalue()
