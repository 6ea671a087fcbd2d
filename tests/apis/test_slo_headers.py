import pytest

from epp.extproc.headers import ignored_headers, new_request


@pytest.mark.parametrize(
    ("headers", "targets"),
    [
        ({}, (None, None)),
        ({"x-slo-ttft-ms": "1500", "x-slo-tpot-ms": " 12.5 "}, (1.5, 0.0125)),
        ({"x-llm-d-slo-tpot-ms": "5e1"}, (None, 0.05)),
        ({"x-slo-ttft-ms": "1000", "x-llm-d-slo-ttft-ms": "2000"}, (2, None)),
        ({"x-slo-ttft-ms": "1000", "x-llm-d-slo-ttft-ms": "soon"}, (1, None)),
    ],
)
def test_headers_give_the_targets(headers, targets):
    request = new_request(headers, 0)
    assert (request.ttft_target_s, request.tpot_target_s) == targets
    assert request.has_targets == any(targets)


@pytest.mark.parametrize("text", ["", "0", "-5", "nan", "inf", "1e999", "2s", "1,2", "1e-323"])
def test_a_target_that_is_not_a_positive_number_is_ignored(text):
    request = new_request({"x-slo-ttft-ms": text, "x-slo-tpot-ms": "50"}, 0)
    assert (request.ttft_target_s, request.tpot_target_s, request._invalid_targets) == (None, 0.05, 1)


def test_a_spelling_that_is_not_obeyed_sets_no_target():
    headers = {"x-llm-d-slo-ttft-ms": "1", "x-llm-d-slo-tpot-ms": "1"}
    assert not new_request(headers, 0, ignored_headers(["gie"])).has_targets
