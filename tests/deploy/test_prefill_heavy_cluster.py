"""The workflow's cluster script against a real API server, where objects are checked but no pod runs."""

import os
import subprocess
from pathlib import Path

from epp.tools.testbed.fetch import tool

SCRIPT = Path(__file__).parents[2] / ".github" / "prefill-heavy" / "cluster.sh"


def test_both_pickers_are_deployed_and_everything_is_cleaned_up(cluster, tmp_path):
    environ = {
        "PATH": os.pathsep.join([str(tool("helm").parent), str(tool("kubectl").parent), os.defpath]),
        "HOME": str(tmp_path),
        "KUBECONFIG_TEXT": cluster.kubeconfig.read_text(),
        "NAMESPACE": "run-1",
        "IMAGE_REPOSITORY": "localhost:5000/epp",
    }

    def get(kinds, path):
        return cluster.kubectl("get", kinds, "--namespace=run-1", f"--output=jsonpath={{{path}}}").split()

    subprocess.run([SCRIPT, "deploy"], env=environ, cwd=tmp_path, check=True)
    assert get("deployments", ".items[*].metadata.name") == ["baseline-epp", "candidate-epp", "vllm"]
    assert "localhost:5000/epp:run-1-candidate" in get("deployment/candidate-epp", "..image")
    assert "8081" in get("service/candidate-epp", "..port")
    assert set(get("roles", "..verbs[*]")) == {"get", "list", "watch"}

    subprocess.run([SCRIPT, "clean"], env=environ, cwd=tmp_path, check=True)
    assert get("deployments", ".items[*].metadata.name") == ["vllm"]
    assert get("namespace/run-1", ".status.phase") == ["Terminating"]
