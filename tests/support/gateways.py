"""The messages of the two gateways that are not built on Envoy, as their source sends them."""

from epp._proto import ext_proc_pb2 as pb
from tests.support.ext_proc import body


def nginx_request(data, extra=None):
    """NGINX Gateway Fabric 2.6: no pseudo-headers, values in `value`, and the body in one piece."""
    fields = {"content-type": "application/json", "x-epp-host": "epp.default", "x-epp-port": "9002"}
    listed = [{"key": name, "value": value} for name, value in (fields | (extra or {})).items()]
    messages = [
        pb.ProcessingRequest(request_headers={"headers": {"headers": listed}, "end_of_stream": not data})
    ]
    return [*messages, body("request", data, end=True)] if data else messages


def _agentgateway_headers(fields, pseudo):
    listed = [{"key": name, "raw_value": value.encode()} for name, value in fields.items()]
    return {
        "headers": {"headers": listed + [{"key": name, "value": value} for name, value in pseudo.items()]}
    }


def agentgateway_request(data, extra=None):
    """agentgateway 1.4: the pseudo-headers last, and an empty piece to end the body."""
    fields = {"content-type": "application/json", "content-length": str(len(data)), **(extra or {})}
    pseudo = {":method": "POST", ":scheme": "http", ":authority": "pool", ":path": "/v1/chat/completions"}
    modes = dict.fromkeys(("request_body_mode", "response_body_mode"), "FULL_DUPLEX_STREAMED")
    first = pb.ProcessingRequest(request_headers=_agentgateway_headers(fields, pseudo), protocol_config=modes)
    return [first, body("request", data[:20]), body("request", data[20:]), body("request", b"", end=True)]


def agentgateway_response(served, *chunks):
    """Every message names the endpoint that served."""
    head = _agentgateway_headers({"content-type": "text/event-stream"}, {":status": "200"})
    messages = [pb.ProcessingRequest(response_headers=head), *(body("response", chunk) for chunk in chunks)]
    messages.append(body("response", b"", end=True))
    for message in messages:
        message.metadata_context.filter_metadata["envoy.lb"]["x-gateway-destination-endpoint-served"] = served
    return messages


def destination_in(replies):
    """What both read: one header's `raw_value` in the reply to the request's headers. None if there is none."""
    for reply in replies:
        for option in reply.request_headers.response.header_mutation.set_headers:
            if option.header.key == "x-gateway-destination-endpoint":
                return option.header.raw_value.decode()
    return None
