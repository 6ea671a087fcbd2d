"""The real programs that tests and benchmarks run against, fetched once into the checkout's .tools/.

`python -m epp.tools.testbed.fetch [NAME...]` fetches them ahead of time and prints their paths.
"""

import asyncio
import fcntl
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[4]
ROOT = CHECKOUT / ".tools"

_NGHTTP2 = "lib/libnghttp2.dylib" if sys.platform == "darwin" else "lib/libnghttp2.so.14"

# Name: the conda-forge package, its version and build, and the file in it.
_CONDA = {
    "etcd": ("etcd", "3.4.16", "bin/etcd"),
    "kube-apiserver": ("kubernetes-server", "1.34.3", "bin/kube-apiserver"),
    "kubectl": ("kubernetes-client", "1.34.3", "bin/kubectl"),
    "helm": ("kubernetes-helm", "4.2.0", "bin/helm"),
    "actionlint": ("actionlint", "1.7.12", "bin/actionlint"),
    "prometheus": ("prometheus", "2.34.0", "bin/prometheus"),
    "valkey-server": ("valkey-server", "9.1.0", "bin/valkey-server"),
    "libnghttp2": ("libnghttp2", "1.68.1", _NGHTTP2),
    "llama-server": ("llama.cpp", "9222 cpu*", "bin/llama-server"),
    "kind": ("kubernetes-kind", "0.31.0", "bin/kind"),
}
_ALIASES = {"llama.cpp": "llama-server"}
_ON_DEMAND = {"llama-server", "kind"}
NAMES = (*_CONDA, "promtool", "chromium")


class ToolError(Exception):
    """A program is unknown, or could not be fetched."""


def tool(name: str) -> Path:
    """The path of a program (for libnghttp2, of the shared library), fetched if need be."""
    name = _ALIASES.get(name, name)
    if name == "promtool":
        if found := shutil.which(name):
            return Path(found)
        return _fetch_once("promtool", "usr/bin/promtool", _unpack_promtool)
    if name == "chromium":
        found = next(filter(None, map(shutil.which, ("chromium", "google-chrome"))), None)
        return Path(found) if found else _fetch_once("chromium", "run", _unpack_chromium)
    if name not in _CONDA:
        raise ToolError(f"{name!r} is not a known tool; choose from {', '.join(NAMES)}")
    package, pin, file = _CONDA[name]
    return _fetch_once(
        f"{package}-{pin.split()[0]}", file, lambda prefix: _install(f"{package} =={pin}", prefix)
    )


def _fetch_once(directory: str, file: str, fetch: Callable[[Path], None]) -> Path:
    prefix = ROOT / directory
    done = prefix / ".complete"
    if not done.exists():
        ROOT.mkdir(exist_ok=True)
        with (ROOT / f"{directory}.lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not done.exists():
                # An interrupted fetch may have left part of it.
                shutil.rmtree(prefix, ignore_errors=True)
                fetch(prefix)
                if not (prefix / file).exists():
                    raise ToolError(f"{directory} was fetched, but holds no {file}")
                done.touch()
    return prefix / file


def _install(spec: str, prefix: Path) -> None:
    import rattler  # A development dependency, needed only for the first fetch.

    async def install() -> None:
        records = await rattler.solve(
            ["conda-forge"],
            [spec],
            gateway=rattler.Gateway(ROOT / "cache" / "index"),
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        await rattler.install(records, prefix, cache_dir=ROOT / "cache" / "packages", show_progress=False)

    # In a thread of its own, because the caller may be inside an event loop.
    with ThreadPoolExecutor(1) as thread:
        try:
            thread.submit(asyncio.run, install()).result()
        except Exception as error:
            raise ToolError(f"cannot fetch {spec} from conda-forge: {error}") from error


def _unpack(name: str, prefix: Path, *attempts: list[str]) -> None:
    """Unpacks what the first apt-get command that works downloads. With lists of its own, it needs no root."""
    if not shutil.which("apt-get"):
        raise ToolError(f"{name} is fetched with apt-get, which is not here; put {name} on PATH")
    with tempfile.TemporaryDirectory(dir=ROOT) as directory:
        work = Path(directory)
        for folder in ("lists", "archives"):
            (work / folder / "partial").mkdir(parents=True)
        # Read after the system's settings, whose hooks write to system directories.
        (work / "apt.conf").write_text(
            f'Dir::State::Lists "{work}/lists"; Dir::Cache "{work}"; Acquire::Languages "none";\n'
            'Debug::NoLocking "true";\n'
            "#clear APT::Update::Pre-Invoke;\n"
            "#clear APT::Update::Post-Invoke;\n"
            "#clear APT::Update::Post-Invoke-Success;\n"
        )

        def apt(*args: str) -> subprocess.CompletedProcess[str]:
            command = ["apt-get", "-qq", "-c", str(work / "apt.conf"), *args]
            return subprocess.run(command, cwd=work, capture_output=True, text=True, timeout=300)

        # A broken third-party source fails the update, and still leaves the lists that matter.
        complaints = apt("update").stderr
        for attempt in attempts:
            result = apt(*attempt)
            if result.returncode == 0:
                for package in work.rglob("*.deb"):
                    subprocess.run(["dpkg-deb", "-x", package, prefix], check=True)
                return
            complaints += result.stderr
    raise ToolError(f"cannot fetch {name} with apt-get; put it on PATH.\n{complaints}")


def _unpack_promtool(prefix: Path) -> None:
    """conda-forge's Prometheus lacks promtool, and later releases of Debian split it from the server."""
    _unpack("promtool", prefix, ["download", "promtool"], ["download", "prometheus"])


def _unpack_chromium(prefix: Path) -> None:
    """Debian's browser and the libraries that this machine lacks for it, behind a script that finds them."""
    download = ["install", "--download-only", "--reinstall", "--no-install-recommends"]
    _unpack("chromium", prefix, [*download, "chromium-headless-shell", "chromium-common"])
    (prefix / "run").write_text(
        '#!/bin/sh\nroot=$(dirname "$0")\n'
        'for folder in "$root"/lib/*-gnu "$root"/usr/lib/*-gnu "$root"/usr/lib/*-gnu/pulseaudio; do\n'
        '  export LD_LIBRARY_PATH="$folder${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"\ndone\n'
        'exec "$root/usr/lib/chromium/chromium-headless-shell" "$@"\n'
    )
    (prefix / "run").chmod(0o755)


def main(names: list[str]) -> int:
    names = names or [name for name in NAMES if name not in _ON_DEMAND]
    failed = False
    with ThreadPoolExecutor(4) as threads:
        for name, fetching in [(name, threads.submit(tool, name)) for name in names]:
            try:
                print(f"{name:16}{os.path.relpath(fetching.result())}")
            except ToolError as error:
                print(f"{name:16}{error}", file=sys.stderr)
                failed = True
    return int(failed)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
