"""The one way to make a router. The server, the simulator, the benchmarks and the tests all use it."""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from random import Random

from epp.config.loader import build
from epp.config.options import Settings
from epp.config.resolved import Resolved
from epp.core.datastore import Datastore
from epp.core.events import Observer
from epp.core.router import Router
from epp.core.types import CallAt, Clock
from epp.flow_control.control import FlowControl
from epp.outliers.attempts import Attempts
from epp.outliers.detector import OutlierDetector
from epp.plugin.context import Context

_DEFAULTS = Settings()


class WiredRouter(Router):
    """A router whose queue and outlier detector are known in full, for the adapters that show or drive them."""

    flow: FlowControl
    outliers: OutlierDetector


@dataclass(slots=True)
class ConfiguredRouter:
    """A router, and the config that is in force on it."""

    router: WiredRouter
    config: Resolved
    context: Context
    source: str
    settings: Settings

    def reload(self, text: str | None, prepare: Callable[[Resolved], None] = lambda config: None) -> None:
        """Switches to another config, whose plugins find the old ones' state in `context.shared`.

        `prepare` is shown the new config first. If it raises, or the config is wrong, nothing changes.
        """
        context, settings = replace(self.context), self.settings
        with context._state.rebuilding():
            config = build(text, self.source, context, scrape=settings.scrape, environ=settings.environ)
            prepare(config)
        # Plugins and their context refer to each other. Break that cycle when their last request has ended.
        weakref.finalize(self.config.policy, self.context.plugins.clear)
        old, self.config, self.context = self.config, config, context
        if old.rules or old.objectives or config.rules or config.objectives:
            self.apply_rules()
        self.router.adopt(config.policy)
        self.router.flow.configure(config.flow)

    def apply_rules(self) -> None:
        """Puts the config's `models` and `objectives` in force, unless an InferencePool's objects give them."""
        config, settings, models = self.config, self.settings, self.router.store.models
        if (
            not settings.pool_name
            or settings.endpoints
            or settings.endpoint_selector
            or settings.endpoints_file
            or config.file_discovery
        ):
            models.set_inference_models(config.rules)
            models.set_objectives(config.objectives)
        elif config.rules or config.objectives:
            note = (
                f"{self.source}: `models` and `objectives` have no effect with an InferencePool; "
                "create InferenceModel and InferenceObjective objects in their place"
            )
            self.config = replace(config, notes=(*config.notes, note))


def build_router(
    store: Datastore,
    clock: Clock,
    rng: Random,
    text: str | None = None,
    *,
    call_at: CallAt = lambda at, action: None,
    source: str = "built-in",
    settings: Settings = _DEFAULTS,
    observers: Sequence[Observer] = (),
) -> ConfiguredRouter:
    """Builds a router over `store` from a config's text, or from the built-in config for None.

    `source` names the text in messages. `settings` are the picker's flags, so by default the router is the
    one that `epp` runs with no flags. Without `call_at`, the queue acts only on events, and not when time
    passes. Raises `SetupError` if the config is wrong.
    """
    context = Context(
        clock, rng, settings.metrics_staleness_threshold, _emits_scores=settings.emit_endpoint_scores
    )
    config = build(text, source, context, scrape=settings.scrape, environ=settings.environ)
    outliers = OutlierDetector(store, clock, settings.stall_timeout, ejects=settings.eject_sick_pods)
    for observer in (outliers, Attempts(outliers, clock), *observers):
        store.subscribe(observer)
    router = WiredRouter(store, config.policy, clock, rng, outliers, partial(FlowControl, call_at=call_at))
    router.flow.configure(config.flow)
    # A request's priority is known only once it has been read, so a full queue must leave room for uploads.
    router.flow.cap_bytes(settings.buffer_budget * 3 // 4)
    configured = ConfiguredRouter(router, config, context, source, settings)
    # A config with no rules leaves alone those that the caller has put in the store.
    if config.rules or config.objectives:
        configured.apply_rules()
    return configured
