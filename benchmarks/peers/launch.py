"""Starts a picker with upstream's flags. Ours takes them too."""

import argparse
import json
import os
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from benchmarks.peers import configs
from epp.tools.testbed.isolation import require_loopback_only
from epp.tools.testbed.process import free_port, listening
from epp.tools.testbed.stack import Service, Stack, picker_health

POOL = "pool"


def program(text: str) -> Path:
    """The type of a flag that names a program."""
    if not (found := shutil.which(text)):
        raise argparse.ArgumentTypeError(f"{text} is not a program")
    return Path(found).absolute()


def write(stack: Stack, name: str, document: configs.Json) -> Path:
    path = stack.directory / name
    path.write_text(json.dumps(document))
    return path


@dataclass(frozen=True, slots=True)
class Launch:
    """A picker's command, and ports for it. Flags in `command` replace the ones given here."""

    name: str
    command: Sequence[object]
    namespace: str
    env: Mapping[str, str]
    port: int = field(default_factory=free_port)
    health_port: int = field(default_factory=free_port)
    metrics_port: int = field(default_factory=free_port)

    def argv(self) -> list[object]:
        require_loopback_only()
        flags = {
            "pool-name": POOL,
            "pool-namespace": self.namespace,
            "grpc-port": self.port,
            "grpc-health-port": self.health_port,
            "metrics-port": self.metrics_port,
            "v": 1,
            **dict.fromkeys(("secure-serving", "metrics-endpoint-auth", "tracing", "enable-pprof"), "false"),
        }
        given = {str(word).partition("=")[0] for word in self.command}
        return [
            *self.command,
            *(f"--{flag}={value}" for flag, value in flags.items() if f"--{flag}" not in given),
        ]

    def environment(self) -> dict[str, str]:
        return {"PATH": os.defpath, **self.env}

    def ready(self) -> bool:
        # The Go pickers can say that they serve before their port is open.
        return listening(self.port) and picker_health(self.health_port) == "SERVING"

    def start(self, stack: Stack) -> Service:
        process = stack.run(self.name, self.argv(), self.ready, self.environment())
        return Service(process, [self.port], self.metrics_port)
