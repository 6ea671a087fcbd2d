"""What the loader makes of a third party's class: which roles it has, and whether they can be called."""

import functools

import pytest

from epp.config.role_check import ROLES
from epp.core.errors import SetupError
from epp.plugin import CacheIndex, Observer, Params, Predictor, Scorer
from epp.plugin.context import registry
from epp.testkit import Pool, config
from tests.support.pipeline import profile

REF = {"pluginRef": "theirs"}
GATE = {"featureGates": ["flowControl"]}
SESSIONS = {"strategy": "session_id", "sessionIdConfig": {"sources": [{"attribute": "theirs"}]}}
USES = {
    "Filter": config("theirs"),
    "Scorer": config("theirs"),
    "Picker": config("queue-scorer", "theirs", schedulingProfiles=[profile("queue-scorer")]),
    "SaturationDetector": config("queue-scorer", "theirs", saturationDetector=REF),
    "Ordering": config(
        "queue-scorer", "theirs", flowControl={"defaultPriorityBand": {"orderingPolicyRef": "theirs"}}, **GATE
    ),
    "Fairness": config(
        "queue-scorer", "theirs", flowControl={"defaultPriorityBand": {"fairnessPolicyRef": "theirs"}}, **GATE
    ),
    "UsageLimit": config(
        "queue-scorer", "theirs", flowControl={"usageLimitPolicyPluginRef": "theirs"}, **GATE
    ),
    "Decider": config(
        "queue-scorer",
        "theirs",
        {"type": "disagg-profile-handler", "parameters": {"deciders": {"prefill": "theirs"}}},
        schedulingProfiles=[profile("queue-scorer", name=stage) for stage in ("decode", "prefill")],
    ),
    "SessionSource": config("theirs", {"type": "session-affinity-filter", "parameters": SESSIONS}),
}
"""A config that uses the plugin `theirs` in each role. The other roles need only its declaration."""
DECLARED = config("queue-scorer", "theirs")


def methods(role):
    return [name for name, value in vars(role).items() if callable(value) and not name.startswith("_")]


def with_role(role, **overrides):
    members = {name: lambda self, *arguments: None for name in methods(role)}
    members |= dict.fromkeys(role.__annotations__, "")
    return type("Theirs", (Observer,) if role is Observer else (), members | overrides)


@pytest.fixture
def load(monkeypatch):
    def load(cls, text=DECLARED):
        monkeypatch.setitem(registry, "theirs", cls)
        return Pool(text, endpoints=2)

    return load


async def coroutine(self, *arguments):
    pass


async def async_generator(self, *arguments):
    yield


def generator(self, *arguments):
    yield from arguments[1]


class AsyncCallable:
    __call__ = coroutine


@pytest.mark.parametrize("role", ROLES, ids=lambda role: role.__name__)
def test_any_one_role_makes_a_plugin_and_none_of_its_methods_may_be_async(role, load):
    text = USES.get(role.__name__, DECLARED)
    assert not load(with_role(role), text).notes
    assert methods(role)
    for name in methods(role):
        with pytest.raises(SetupError, match=rf"plugins\[\d\]: theirs: Theirs.{name} is async"):
            load(with_role(role, **{name: coroutine}), text)


def test_the_roles_are_found():
    assert {Scorer, Observer, Predictor, CacheIndex} <= set(ROLES)
    assert USES.keys() <= {role.__name__ for role in ROLES}


@pytest.mark.parametrize(
    ("method", "message"),
    [
        (async_generator, "is async"),
        (AsyncCallable(), "is async"),
        (functools.partial(coroutine, None), "is async"),
        (generator, "is a generator"),
        (lambda self, request: [], "cannot take the arguments"),
        (lambda self, request, endpoints, weights: [], "cannot take the arguments"),
        (lambda self, *, request, endpoints: [], "write def score(self, request, endpoints)"),
        (0.5, "is not a method"),
    ],
)
def test_a_method_that_could_never_work_is_refused(method, message, load):
    with pytest.raises(SetupError, match=r"Theirs\.score ") as error:
        load(with_role(Scorer, score=method))
    assert message in str(error.value)


def test_a_shared_observers_hooks_are_checked_too(load):
    class Owner(with_role(Scorer)):
        def __init__(self, context):
            context.shared("books", with_role(Observer, released=lambda self: None))

    with pytest.raises(SetupError, match=r"write def released\(self, lease\)"):
        load(Owner)


def test_unusual_methods_that_do_work_are_accepted(load):
    def supplies_zone(method):
        return functools.wraps(method)(
            lambda self, request, endpoints: method(self, request, endpoints, "west")
        )

    class RateLimiter:
        def admit(self, tenant):
            """A shared object is never an admitter, whatever its methods are called."""

    class Theirs:
        filter = generator

        def __init__(self, context):
            context.shared("limits", RateLimiter)

        @supplies_zone
        def score(self, request, endpoints, zone):
            return [0, 1]

        @staticmethod
        def pick(_, endpoints, totals, spare=None):
            yield endpoints[totals.index(1)]

        def rank(self, one, other):
            """A helper, which only happens to have the name of an ordering policy's method."""

    pool = load(Theirs, config("theirs"))
    assert pool.send().endpoint is pool.endpoints[1]


@pytest.mark.parametrize(
    ("role", "reason"),
    [
        ("Scorer", "no profile lists it"),
        ("SaturationDetector", "neither saturationDetector nor a profile names it"),
        ("Ordering", "the flowControl gate is off, or its section does not name this"),
        ("Decider", "no profile handler names it as a decider"),
        ("SessionSource", "no session-affinity plugin names it as an attribute in sessionIdConfig.sources"),
    ],
)
def test_a_role_that_nothing_uses_gets_a_note(role, reason, load):
    cls = with_role(next(each for each in ROLES if each.__name__ == role))
    (note,) = load(cls, config("queue-scorer", "theirs", schedulingProfiles=[profile("queue-scorer")])).notes
    assert note.endswith(f"plugins[1]: 'theirs' has no effect: {reason}")


def test_a_session_source_that_also_observes_needs_no_reference():
    assert not Pool(config("queue-scorer", "agent-identity")).notes


class Untyped:
    def __init__(self, params):
        pass


class Greedy:
    def __init__(self, database):
        pass


class Broken:
    def __init__(self, params: Params):
        raise KeyError("oops")


class Aimless:
    def scores(self, request, endpoints):
        return []


@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (Untyped, "must be annotated with a subclass of epp.plugin.Params"),
        (Greedy, "takes 'database'"),
        (Broken, "theirs: KeyError: 'oops'"),
        (Aimless, "give it a filter, score, pick or route method"),
    ],
)
def test_a_class_that_cannot_be_built_or_has_no_role_stops_start_up(cls, message, load):
    with pytest.raises(SetupError, match=r"^config:8: plugins\[1\]: ") as error:
        load(cls)
    assert message in str(error.value)
