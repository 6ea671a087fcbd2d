"""The two kinds of failure: a request that is refused, and a setup that cannot work."""

from collections.abc import Mapping
from enum import Enum


class Code(Enum):
    """Why a request was refused: upstream's `error_code` label, and the HTTP status."""

    BAD_REQUEST = "BadRequest", 400
    UNAUTHORIZED = "Unauthorized", 401
    FORBIDDEN = "Forbidden", 403
    NOT_FOUND = "NotFound", 404
    UPLOAD_TIMEOUT = "RequestTimeout", 408
    PRECONDITION_FAILED = "PreconditionFailed", 412
    TOO_LARGE = "RequestTooLarge", 413
    RESOURCE_EXHAUSTED = "ResourceExhausted", 429
    INTERNAL = "Internal", 500
    UNAVAILABLE = "ServiceUnavailable", 503

    def __init__(self, label: str, status: int) -> None:
        self.label = label
        self.status = status


class Rejected(Exception):
    """Answers the client with an error. The message reaches the client, and must quote no prompt."""

    def __init__(self, code: Code, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(f"inference error: {code.label} - {message}")
        self.code = code
        self.headers = headers or {}

    @classmethod
    def for_now(cls, code: Code, message: str, reason: str, retry_after: int = 1) -> "Rejected":
        """A refusal that the client may retry. `reason` completes llm-d's `rejected-...` header value."""
        headers = {"x-llm-d-request-dropped-reason": f"rejected-{reason}", "retry-after": str(retry_after)}
        return cls(code, message, headers)


class SetupError(Exception):
    """A bad flag, file or environment. The message names the place and the fix, and is all that is shown."""
