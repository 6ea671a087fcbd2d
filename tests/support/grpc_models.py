"""Messages of the gRPC model APIs, made with their owners' own protos."""

from google.api.httpbody_pb2 import HttpBody
from smg_grpc_proto.generated import vllm_engine_pb2 as vllm

from epp.extproc.wire import field_prefix

VLLM = "/vllm.grpc.engine.VllmEngine"
VERTEX = "/google.cloud.aiplatform.v1beta1.PredictionService"


def frame(message, compressed=False):
    data = message if isinstance(message, bytes) else message.SerializeToString()
    return bytes([compressed]) + len(data).to_bytes(4) + data


def generate(ids=(1, 2, 3), **fields):
    return vllm.GenerateRequest(**{"tokenized": {"input_ids": ids}, "stream": True} | fields)


def vllm_stream(tokens, prompt_tokens=3, finish_reason="length"):
    """As vLLM streams: each message counts only its own tokens, and so does the last."""
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": 1, "cached_tokens": 2}
    for token in range(tokens):
        yield vllm.GenerateResponse(chunk={"token_ids": [token], **counts})
    yield vllm.GenerateResponse(complete={"finish_reason": finish_reason, **counts})


def http_body(data):
    return HttpBody(content_type="application/json", data=data).SerializeToString()


def vertex_request(data):
    return field_prefix(2, len(inner := http_body(data))) + inner
