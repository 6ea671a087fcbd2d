"""`make image-test`: builds the Dockerfile with buildah and routes a request through the image.

It needs no container engine and no registry: the base is bootstrapped from Debian's packages, as root.
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

from epp import __version__
from epp.core.errors import SetupError
from epp.tools.testbed.process import Process, answers
from epp.tools.testbed.replies import output_text
from tests.support.stack import Envoy, Picker, free_port

ROOT = Path(__file__).parents[1]
BASE = "localhost/epp-test-base"
IMAGE = "localhost/epp-test"
# Where llm-d's image has the picker, which is what KServe runs, and where GIE's has it.
UPSTREAM_PATHS = ("/app/epp", "/epp")
CONFIG = """\
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins:
- type: queue-scorer
"""


def buildah(*args):
    return subprocess.run(["buildah", *args], check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


@contextmanager
def container(image):
    name = buildah("from", "--quiet", "--pull-never", image)
    try:
        yield name
    finally:
        buildah("rm", name)


def bootstrap_base(work):
    if subprocess.run(["buildah", "inspect", "--type=image", BASE], capture_output=True).returncode == 0:
        return BASE
    if os.geteuid() != 0 or not shutil.which("debootstrap"):
        raise SetupError("bootstrapping a base needs root and debootstrap; or name one: ARGS='--base IMAGE'")
    print(f"Bootstrapping {BASE}, once", flush=True)
    packages = "--include=python3,python3-venv,ca-certificates"
    command = ["debootstrap", "--variant=minbase", packages, "bookworm", work / "rootfs"]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    shutil.rmtree(work / "rootfs/var/cache/apt/archives")
    with container("scratch") as base:
        buildah("add", "--quiet", base, work / "rootfs", "/")
        buildah("config", "--env", "PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", base)
        buildah("commit", "--quiet", base, BASE)
    return BASE


def build(base):
    # Otherwise each run would leave the last one's image behind, nameless.
    subprocess.run(["buildah", "rmi", IMAGE], capture_output=True)
    command = ["buildah", "build", "--isolation=chroot", f"--build-arg=BASE={base}", f"--tag={IMAGE}"]
    # Behind a proxy that signs its own certificates, pip needs the machine's authorities.
    if bundle := os.environ.get("SSL_CERT_FILE"):
        command.append(f"--volume={bundle}:/etc/ssl/certs/ca-certificates.crt:ro")
    subprocess.run([*command, ROOT], check=True)


def route_a_request(work):
    settings = json.loads(buildah("inspect", "--type=image", IMAGE))["OCIv1"]["config"]
    (work / "config").mkdir()
    (work / "config/plugins.yaml").write_text(CONFIG)
    port = free_port()
    with container(IMAGE) as first, container(IMAGE) as second:
        run = ["buildah", "run", "--isolation=chroot", f"--volume={work}/config:/config:ro"]
        for path in UPSTREAM_PATHS:
            assert buildah(*run[1:], first, "--", path, "--version") == f"epp {__version__}", path
        server = [*run, first, "--", *settings["Entrypoint"], "sim-server", "--port", port, "--speed", "inf"]
        flags = ["--endpoints", f"127.0.0.1:{port}", "-configFile", "config/plugins.yaml"]
        command = [*run, second, "--", UPSTREAM_PATHS[0]]
        with (
            Process("the model server", server, work / "server.log") as simulated,
            Picker(*flags, omit=["--secure-serving"], command=command) as picker,
            Envoy(picker, tls=True) as envoy,
        ):
            simulated.wait_until(lambda: answers(port, "/health"))
            body = {"model": "m", "prompt": "Hello", "max_tokens": 5}
            reply = envoy.client.post("/v1/completions", json=body).raise_for_status()
            assert reply.json()["choices"][0]["text"] == output_text(5), reply.text
            assert picker.metrics().value("inference_objective_request_total", model_name="m") == 1

            records = [json.loads(line) for line in picker.log().splitlines() if line.startswith("{")]
            assert [r["transport"] for r in records if "transport" in r] == ["nghttp2"], records
            inside = psutil.Process(picker.pid).children(recursive=True)[-1]
            assert inside.uids().effective == 65532, inside.uids()
            inside.send_signal(signal.SIGTERM)
            assert picker.wait() == 0


def main():
    parser = argparse.ArgumentParser(prog="make image-test ARGS=", description=__doc__)
    parser.add_argument("--base", help="build on this image instead")
    base = parser.parse_args().base
    try:
        if not shutil.which("buildah"):
            raise SetupError("buildah is not installed; on Debian, apt-get install buildah debootstrap")
        with tempfile.TemporaryDirectory(prefix="epp-image-") as directory:
            build(base or bootstrap_base(Path(directory)))
            route_a_request(Path(directory))
    except (SetupError, subprocess.CalledProcessError) as error:
        sys.exit(f"image-test: {error}")
    print(f"{IMAGE} routed a request over TLS on nghttp2, as user 65532, and exited 0 on SIGTERM.")


if __name__ == "__main__":
    main()
