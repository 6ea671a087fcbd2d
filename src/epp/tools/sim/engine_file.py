"""An engine model by its name, or from a file that describes an operator's own hardware."""

from dataclasses import replace
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from epp.config.report import Report
from epp.config.source import parse, read_file
from epp.config.validate import validate
from epp.core.errors import SetupError
from epp.tools.sim.engine import DEFAULT_ENGINE, ENGINES, EngineModel

_DEFAULT = ENGINES[DEFAULT_ENGINE]
_PARALLEL_KEYS = {"overhead", "slowdown"}
_BATCHING_KEYS = {"attention", "decode", "read", "step_tokens", "speculation"}


class _EngineFile(BaseModel):
    model_config = ConfigDict(extra="forbid")

    base: float = Field(_DEFAULT.base, ge=1e-5, le=10)
    prefill: float = Field(_DEFAULT.prefill, ge=1e-9, le=1)
    attention: float = Field(_DEFAULT.attention, ge=0, le=1)
    decode: float = Field(_DEFAULT.decode, ge=0, le=1)
    read: float = Field(_DEFAULT.read, ge=0, le=1)
    kv_tokens: int = Field(_DEFAULT.kv_tokens, ge=1024, le=10**9)
    transfer: float = Field(_DEFAULT.transfer, ge=0, le=1)
    step_tokens: int = Field(_DEFAULT.step_tokens, ge=64)
    max_running: int = Field(_DEFAULT.max_running, ge=1)
    max_model_len: int | None = Field(None, ge=2)
    prefix_cache: bool = True
    idle_kv_usage: float = Field(0, ge=0, lt=1)
    chunk_tokens: int = Field(1, ge=1)
    speculation: float = Field(1, ge=1, le=64)
    parallel: bool = False
    overhead: float = Field(0, ge=0, le=10)
    slowdown: float = Field(0, ge=0, le=10)
    host_tokens: int = Field(0, ge=0, le=10**10)
    host_load: float = Field(_DEFAULT.host_load, ge=0, le=1)
    shows_host_tokens: bool = False
    delay: float = Field(0, ge=0, le=10)


def _built_in(name: str) -> str | None:
    return next((known for known in ENGINES if name.lower() in (known, known.rpartition("-")[2])), None)


def describe_engine(name: str) -> str:
    """A sentence for a report, which says what engine its figures assume."""
    if known := _built_in(name):
        return (
            f"The engine is the built-in {known}, which is not your hardware: fit that with `epp calibrate`."
        )
    return f"The engine is the one in {name}."


def find_engine(name: str) -> EngineModel:
    """Takes a name, the size at its end, such as `8b`, or the path of a file."""
    if known := _built_in(name):
        return ENGINES[known]
    if not Path(name).exists():
        raise SetupError(f"unknown engine {name!r}; try {', '.join(ENGINES)}, or the path of a YAML file")
    report = Report(name)
    settings = validate(
        _EngineFile,
        parse(read_file(name), report),
        (),
        report,
        lambda location, fix: report.problem(location, f"unknown field; {fix}"),
    )
    report.stop_if_wrong()
    assert settings is not None
    if unused := settings.model_fields_set & (_BATCHING_KEYS if settings.parallel else _PARALLEL_KEYS):
        form = "with" if settings.parallel else "without"
        raise SetupError(f"{name}: {', '.join(sorted(unused))} would do nothing {form} `parallel: true`")
    if not settings.host_tokens and (
        unused := settings.model_fields_set & {"host_load", "shows_host_tokens"}
    ):
        raise SetupError(f"{name}: {', '.join(sorted(unused))} would do nothing without `host_tokens`")
    return replace(_DEFAULT, **settings.model_dump())
