"""What a picker with a fixed list of endpoints says about the cluster that it happens to find."""

import json

import pytest

from epp.app.sources import open_cluster
from epp.cli.flags import parse

KUBECONFIG = {
    "current-context": "c",
    "contexts": [{"name": "c", "context": {"cluster": "c", "user": "u"}}],
    "clusters": [{"name": "c", "cluster": {"server": "http://127.0.0.1:1"}}],
    "users": [{"name": "u", "user": {"token": "t"}}],
}


@pytest.mark.parametrize("auth", [None, True, False])
async def test_auth_on_metrics_that_nobody_asked_for_is_announced(tmp_path, monkeypatch, caplog, auth):
    (path := tmp_path / "kubeconfig").write_text(json.dumps(KUBECONFIG))
    monkeypatch.setenv("KUBECONFIG", str(path))
    flags = [] if auth is None else [f"--metrics-endpoint-auth={auth}"]
    if cluster := await open_cluster(parse(["--endpoints=127.0.0.1:1", *flags], {}), None):
        await cluster.close()
    assert bool(cluster) == (auth is not False)
    assert ("401" in caplog.text and "--metrics-endpoint-auth=false" in caplog.text) == (auth is None)
