"""Every file that users write reads the same in each encoding that their editors and shells save."""

import json

import pytest

from epp.config.report import Report
from epp.config.source import parse, read_file
from epp.discovery import file
from epp.tools.sim.engine_file import find_engine
from epp.tools.sim.traces import read_trace

ENDPOINTS = {"endpoints": [{"address": "127.0.0.1", "port": 8000, "labels": {"site": "Zürich 🙂"}}]}
ENDPOINTS_YAML = "# é\nendpoints:\n- {address: 127.0.0.1, port: 8000, labels: {site: Zürich 🙂}}\n"
ENDPOINTS_JSON = json.dumps(ENDPOINTS, indent="\t")
RECORD = '{"timestamp": 5, "input_length": 600, "output_length": 7, "hash_ids": [1, 2], "note": "é"}\n'


@pytest.fixture(params=["utf-8", "utf-8 marked", "utf-16-le marked", "utf-16-be marked"])
def save(request, tmp_path):
    encoding, *marked = request.param.split()

    def write(*texts):
        """Several texts are saved one by one, and the files joined."""
        mark, path = "\ufeff" if marked else "", tmp_path / "saved"
        path.write_bytes(b"".join((mark + text.replace("\n", "\r\n")).encode(encoding) for text in texts))
        return path

    return write


@pytest.mark.parametrize("text", [ENDPOINTS_YAML, ENDPOINTS_JSON], ids=["yaml", "json"])
def test_a_config(save, text):
    assert parse(read_file(save(text)), Report("c")) == ENDPOINTS


@pytest.mark.parametrize("text", [ENDPOINTS_YAML, ENDPOINTS_JSON], ids=["yaml", "json"])
def test_config_text_that_the_shell_took_from_a_marked_file(text):
    assert parse("\ufeff" + text, Report("c")) == ENDPOINTS


@pytest.mark.parametrize("text", [ENDPOINTS_YAML, ENDPOINTS_JSON], ids=["yaml", "json"])
def test_an_endpoints_file(save, text):
    path = save(text)
    (endpoint,) = file._parse(path.read_bytes(), path)
    assert (endpoint.address, endpoint.labels) == ("127.0.0.1:8000", {"site": "Zürich 🙂"})


def test_two_traces_that_were_joined(save):
    records = read_trace(save(RECORD, RECORD.replace("600", "700"))).records
    assert [(record.input_length, record.output_length) for record in records] == [(600, 7), (700, 7)]


def test_an_engine_file(save):
    assert find_engine(str(save("max_running: 7  # é\n"))).max_running == 7
