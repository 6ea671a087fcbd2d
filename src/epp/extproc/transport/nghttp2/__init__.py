"""A gRPC server on libnghttp2. Each socket read is one batch and one write, with no task for any call."""

from epp.extproc.transport.nghttp2.library import available
from epp.extproc.transport.nghttp2.limits import ServerLimits
from epp.extproc.transport.nghttp2.server import start

__all__ = ["ServerLimits", "available", "start"]
