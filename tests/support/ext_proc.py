"""The messages that a proxy sends, and a stream that collects the replies."""

from epp._proto import ext_proc_pb2 as pb
from epp.extproc.transport.interface import Status

SSE = {":status": "200", "content-type": "text/event-stream"}


def headers(phase, fields, end=False, **rest):
    listed = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
    content = {"headers": {"headers": listed}, "end_of_stream": end}
    return pb.ProcessingRequest(**{f"{phase}_headers": content}, **rest)


def body(phase, data, end=False):
    return pb.ProcessingRequest(**{f"{phase}_body": {"body": data, "end_of_stream": end}})


class Stream:
    """Keeps to the transports' side of the bargain: nothing follows `finish` but one `close`."""

    def __init__(self, processor):
        self.replies, self.status, self.closed = [], None, False
        self._exchange = processor(self)

    def send(self, message):
        assert not self.closed
        if self.status is None:
            self.replies.append(pb.ProcessingResponse.FromString(message))

    def finish(self, status=Status.OK, details=""):
        self.status = status if self.status is None else self.status

    def feed(self, *messages):
        for message in messages:
            if self.status is None:
                self._exchange.receive(message if isinstance(message, bytes) else message.SerializeToString())
        return self

    def close(self):
        if not self.closed:
            self.closed = True
            self._exchange.close()

    def of_kind(self, kind):
        return [getattr(reply, kind) for reply in self.replies if reply.HasField(kind)]

    def forwarded(self, phase):
        """The body that a proxy in full duplex would pass on."""
        return b"".join(
            r.response.body_mutation.streamed_response.body for r in self.of_kind(f"{phase}_body")
        )
