"""Our protos against Envoy's own, and the shortcuts for chunks and headers against the full decoder."""

import dataclasses

import betterproto2
import pytest
from envoy_data_plane.envoy.config.core import v3 as core
from envoy_data_plane.envoy.extensions.filters.http.ext_proc.v3 import ProcessingModeBodySendMode
from envoy_data_plane.envoy.service.ext_proc import v3 as envoy
from envoy_data_plane.envoy.type.v3 import HttpStatus
from hypothesis import given
from hypothesis import strategies as st

from epp._proto import ext_proc_pb2 as pb
from epp.extproc import messages, wire

TWINS = {
    "PhaseResponse": [envoy.HeadersResponse, envoy.BodyResponse],
    "HttpBody": [envoy.HttpBody, envoy.StreamedBodyResponse],
    "HttpStatus": [HttpStatus],
}
TYPES = {5: "enum", 8: "bool", 9: "string", 11: "message", 12: "bytes", 13: "uint32", 14: "enum"}


@pytest.mark.parametrize("name", pb.DESCRIPTOR.message_types_by_name)
def test_every_field_has_envoys_name_number_and_type(name):
    ours = pb.DESCRIPTOR.message_types_by_name[name].fields
    for twin in TWINS.get(name) or [getattr(envoy, name, None) or getattr(core, name)]:
        theirs = {f.name: betterproto2.FieldMetadata.get(f) for f in dataclasses.fields(twin)}
        kinds = {name: (m.number, m.proto_type.replace("map", "message")) for name, m in theirs.items()}
        assert {f.name: (f.number, TYPES[f.type]) for f in ours}.items() <= kinds.items()


def test_every_enum_has_envoys_values():
    assert dict(pb.BodySendMode.items()) == {mode.name: mode.value for mode in ProcessingModeBodySendMode}
    for name, value in pb.HeaderValueOption.HeaderAppendAction.items():
        assert core.HeaderValueOptionHeaderAppendAction[name].value == value


@pytest.mark.parametrize("end", [False, True])
@pytest.mark.parametrize(
    "size", [0, 1, 117, 119, 121, 123, 125, 127, 128, 255, 256, 16_370, 16_380, 16_381, 16_384, 2_097_152]
)
def test_chunks_of_every_size_go_both_ways(size, end):
    data = b"x" * size
    for field, phase in ((wire.REQUEST_BODY, "request_body"), (wire.RESPONSE_BODY, "response_body")):
        reply = envoy.ProcessingResponse.parse(wire.streamed_body(field, data, end))
        piece = getattr(reply, phase).response.body_mutation.streamed_response
        assert (piece.body, piece.end_of_stream) == (data, end)
    message = pb.ProcessingRequest(response_body={"body": data, "end_of_stream": end})
    upload = pb.ProcessingRequest(request_body=message.response_body, metadata_context={})
    assert wire.request_chunk(upload.SerializeToString()) == (data, end)
    assert wire.response_chunk(message.SerializeToString()) == (data, end)
    for each in (message, upload):
        each.metadata_context.filter_metadata["envoy.lb"]["served"] = "127.0.0.1:80"
    assert wire.request_chunk(upload.SerializeToString()) is None
    assert wire.response_chunk(message.SerializeToString()) == (data, end)


def test_a_token_may_be_followed_by_metadata_and_by_nothing_else():
    start = pb.ProcessingRequest(response_body={"body": b"x" * 200}).SerializeToString()
    assert wire.response_chunk(start + b"\x42\x02\x0a\x00") == (b"x" * 200, False)
    for rest in (b"\x2a\x02\x10\x01", b"\x42\x00\x3a\x00", b"\x42\x03\x0a\x00"):
        assert wire.response_chunk(start + rest) is None


def varint(value, padding):
    groups = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)] + [0] * padding
    return bytes([*(group | 0x80 for group in groups[:-1]), groups[-1]])


def field(number, payloads):
    paddings = st.sampled_from([0, 0, 0, 1, 3])
    return st.builds(
        lambda data, pad: bytes([number << 3 | 2]) + varint(len(data), pad) + data, payloads, paddings
    )


def message(*fields):
    """Any order and any repeats, which protobuf allows."""
    return st.lists(st.one_of(*fields), min_size=1, max_size=3).map(b"".join)


data_fields = field(1, st.binary(max_size=20) | st.sampled_from([b"\x10\x01", b"\x42\x00", b"x" * 130]))
flags = st.sampled_from([b"\x10\x01", b"\x10\x00", b"\x10\x02", b"\x10\x81\x00", b"\x18\x01"])
bodies = data_fields | message(data_fields, flags) | st.just(b"")
empty = st.just(b"")


@given(st.lists(message(field(5, bodies), field(8, empty), field(4, bodies), field(7, empty)), min_size=20))
def test_the_shortcut_agrees_with_the_decoder_on_every_valid_encoding(encodings):
    for encoding in encodings:
        full = pb.ProcessingRequest.FromString(encoding)
        for kind, shortcut in (("request_body", wire.request_chunk), ("response_body", wire.response_chunk)):
            if (short := shortcut(encoding)) is not None:
                assert full.WhichOneof("request") == kind
                assert short == (getattr(full, kind).body, getattr(full, kind).end_of_stream)


@pytest.mark.parametrize("end", [False, True])
def test_the_shortcut_takes_no_truncated_message(end):
    whole = pb.ProcessingRequest(response_body={"body": b"x" * 200, "end_of_stream": end}).SerializeToString()
    assert [wire.response_chunk(whole[:size]) for size in range(len(whole))] == [None] * len(whole)


@pytest.mark.parametrize("size", [1, 124, 125, 127, 128, 129, 200, 16_380, 16_381, 16_384])
def test_a_token_is_echoed_by_its_layout_only_if_the_decoder_would_agree(size):
    def echo(message):
        stop, after, head = wire.token_layout(message[:6], len(message)) or (0, None, b"")
        return head + message[6:stop] if stop and message.startswith(after, stop) else None

    data = b"\x42" * size
    whole = pb.ProcessingRequest(response_body={"body": data}).SerializeToString()
    reply = wire.streamed_body(wire.RESPONSE_BODY, data, False) if 128 <= size <= 16_380 else None
    for metadata_bytes in (0, 127, 128, 300):
        assert echo(whole + wire.field_prefix(8, metadata_bytes) + bytes(metadata_bytes)) == reply
    assert echo(whole) == reply
    ended = pb.ProcessingRequest(response_body={"body": data, "end_of_stream": True}).SerializeToString()
    others = [
        ended,
        whole[:-1],
        whole[:5],
        b"",
        whole + b"\x42",
        whole + b"\x42\x05",
        whole + b"\x2a\x02\x10\x01",
    ]
    assert [echo(message) for message in others] == [None] * len(others)


def header_message(kind, pairs, end=False, **beside):
    headers = {"headers": [{"key": name, "raw_value": value} for name, value in pairs]}
    return pb.ProcessingRequest(**{kind: {"headers": headers, "end_of_stream": end}}, **beside)


@pytest.mark.parametrize("kind", ["request_headers", "response_headers"])
@pytest.mark.parametrize("end", [False, True])
@pytest.mark.parametrize("size", [0, 1, 10, 26, 110, 127, 128, 16_384])
def test_envoys_headers_of_every_size_take_the_shortcut(kind, end, size):
    pairs = [(":path", b"/"), ("Authorization", b"x" * size), ("a", b"first"), ("a", b"last")]
    beside = {"protocol_config": {"request_body_mode": pb.BUFFERED}}
    encoding = header_message(kind, pairs, end, **beside).SerializeToString()
    fields = {":path": "/", "authorization": "x" * size, "a": "last"}
    assert wire.header_block(encoding) == (
        kind,
        fields,
        end,
        pb.ProcessingRequest(**beside).SerializeToString(),
    )
    assert messages.decode(encoding).envelope.body_modes == (pb.BUFFERED, pb.NONE)


def test_a_value_that_looks_like_another_header_stays_a_value():
    inner = pb.HeaderMap(headers=[{"key": "x-gateway-inference-objective", "raw_value": b"top"}])
    value = inner.SerializeToString()
    encoding = header_message("request_headers", [("a", value)]).SerializeToString()
    assert messages.decode(encoding).fields == {"a": value.decode()}


def test_headers_that_are_not_ascii_are_read_as_utf8():
    encoding = header_message("request_headers", [("É", "é".encode()), ("b", b"\xff")]).SerializeToString()
    assert messages.decode(encoding).fields == {"é": "é", "b": "\ufffd"}


def test_the_shortcut_takes_no_truncated_headers():
    whole = header_message("request_headers", [("a", b"x" * 200), ("b", b"")], True).SerializeToString()
    assert [wire.header_block(whole[:size]) for size in range(len(whole))] == [None] * len(whole)


texts = st.sampled_from([b"", b"A", b"\n\x01k", b"\x1a\x01v", "é".encode(), b"x" * 130])
names, raw_values = field(1, texts), field(3, texts)
entries = st.builds(bytes.__add__, names, raw_values) | message(names, field(2, texts), raw_values)
header_maps = field(1, message(field(1, entries), field(1, entries), field(2, entries)))
blocks = header_maps | message(header_maps, flags)


@given(st.lists(message(field(2, blocks), field(3, blocks), field(11, empty), field(4, empty)), min_size=20))
def test_headers_are_read_as_the_decoder_reads_them_in_every_valid_encoding(encodings):
    for encoding in encodings:
        assert messages.decode(encoding) == messages.decode_in_full(pb.ProcessingRequest.FromString(encoding))


@pytest.mark.parametrize(
    ("kind", "subset"),
    [("request_headers", {"127.0.0.1"}), ("request_body", {"127.0.0.1"}), ("response_headers", None)],
)
def test_a_subset_hint_is_read_only_while_it_can_still_matter(kind, subset):
    message = pb.ProcessingRequest(**{kind: {}})
    hint = message.metadata_context.filter_metadata["envoy.lb.subset_hint"]
    hint["x-gateway-destination-endpoint-subset"] = ["127.0.0.1"]
    assert messages.decode(message.SerializeToString()).envelope.subset == subset
