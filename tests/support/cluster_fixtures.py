"""The fixtures that give a test a real API server, and a namespace of its own."""

import pytest

from epp.tools.testbed.cluster import CRDS, ApiServer, load_yaml


@pytest.fixture(scope="session")
def cluster(tmp_path_factory):
    """Has every CRD of config/crds. A test that changes them, or stops it, must put that right."""
    with ApiServer(tmp_path_factory.mktemp("cluster")) as server:
        server.install_crds(load_yaml(*CRDS))
        yield server


@pytest.fixture
def namespace(cluster):
    return cluster.namespace()
