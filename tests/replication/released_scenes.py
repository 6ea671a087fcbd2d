"""The requests behind `released_messages.json`, which holds what release 1dba5a7 sent for them."""

from epp.plugin import Usage
from tests.support.replicas import Replica, prompt

CONFIGS = {
    "default": None,
    "all": """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- {type: cost-scorer}
- {type: prefix-cache-scorer}
- {type: session-affinity-filter, name: sticky, parameters: {strategy: session_id}}
""",
    "gie": """
apiVersion: inference.networking.x-k8s.io/v1alpha1
kind: EndpointPickerConfig
plugins: [{type: prefix-cache-scorer, name: prefixes}]
""",
    "split": """
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
plugins:
- {type: prefill-filter}
- {type: decode-filter}
- {type: cost-scorer}
- {type: prefix-cache-scorer}
- {type: always-disagg-pd-decider}
- {type: disagg-profile-handler, parameters: {deciders: {prefill: always-disagg-pd-decider}}}
schedulingProfiles:
- {name: prefill, plugins: [{pluginRef: prefill-filter}, {pluginRef: cost-scorer}, {pluginRef: prefix-cache-scorer}]}
- {name: decode, plugins: [{pluginRef: decode-filter}, {pluginRef: cost-scorer}]}
""",
}
TALK = prompt("talk", 600)


def replica(name, scene):
    made = Replica(name, CONFIGS[scene])
    if scene == "split":
        for endpoint, role in zip(made.store.endpoints, ["prefill", "decode", "none"], strict=True):
            endpoint.labels = {"llm-d.ai/role": role}
    return made


def play(scene):
    """Returns the replica that routed the scene's requests."""
    sender = replica("a", scene)
    if scene == "split":
        sender.serve(TALK)
        sender.route(TALK + b" and more")
        whole = sender.route(prompt("other", 300))
        whole.respond(200)
        whole.prefilled()
        return sender

    def route(text, to, session, **fields):
        return sender.route(text, to=to, headers={"x-session-id": session}, **fields)

    first = route(TALK, 1, "kept")
    first.respond(200)
    first.first_token()
    first.release(complete=True, usage=Usage(150, 20, 0))
    route(TALK + b" and more", 1, "kept", max_tokens=7, has_media=True).first_token()
    failed = route(prompt("failed", 300), 0, "failed")
    failed.respond(503)
    failed.release(complete=True)
    route(prompt("moved", 300), 0, "moved").respond(200, "127.0.0.1:8002")
    sender.route(to=0, prompts=[prompt("x", 200), prompt("y", 100)], tokenized=True)
    sender.route(to=0, prompts=[], api="", body_bytes=1 << 20)
    sender.router.responses.remember("resp_1", sender.store.endpoints[2])
    return sender
