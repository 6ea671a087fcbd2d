"""The recipes of config/envoy: tenants from API keys and JWTs, and two pools behind one port."""

import base64
import hmac
import json

import anthropic
import openai
import pytest

from tests.support.envoy_examples import EXAMPLES, running
from tests.support.stack import ModelServer, Picker

PATH = "/v1/completions"
MESSAGES = [{"role": "user", "content": "Hello"}]
CONFIG = """\
apiVersion: llm-d.ai/v1alpha1
kind: EndpointPickerConfig
featureGates: [flowControl]
objectives: [{name: chat, priority: 10}, {name: batch, priority: -1}]
"""
OWN_CLAIMS = {
    f"x-{prefix}-inference-{name}": "chat"
    for prefix in ("llm-d", "gateway")
    for name in ("objective", "fairness-id")
}
SIGNING_KEY = b"a signing key that is only for this test"


@pytest.fixture(scope="module")
def server():
    with ModelServer() as server:
        yield server


@pytest.fixture(scope="module")
def picker(server):
    with Picker("--endpoints", server.address, "--config-text", CONFIG) as picker:
        yield picker


def queued(picker, tenant, priority):
    """How many requests have passed through the queue with this tenant and priority."""
    name = "inference_extension_flow_control_request_queue_duration_seconds_count"
    return picker.metrics().value(name, fairness_id=tenant, priority=str(priority))


def ask_openai(envoy, key, model="m"):
    with openai.OpenAI(base_url=f"{envoy.url}/v1", api_key=key, max_retries=0) as client:
        return client.chat.completions.create(model=model, messages=MESSAGES, extra_headers=OWN_CLAIMS)


def ask_anthropic(envoy, key, model="m"):
    with anthropic.Anthropic(base_url=envoy.url, api_key=key, max_retries=0) as client:
        return client.messages.create(model=model, messages=MESSAGES, max_tokens=2, extra_headers=OWN_CLAIMS)


def test_an_api_key_becomes_a_tenant_and_a_priority(picker, server):
    server.requests.clear()
    with running(EXAMPLES["tenants-api-key"][1], picker) as envoy:
        ask_openai(envoy, "REPLACE-ME-1")
        ask_openai(envoy, "REPLACE-ME-2")
        ask_anthropic(envoy, "REPLACE-ME-2")
        with pytest.raises(openai.AuthenticationError):
            ask_openai(envoy, "unknown")
        assert envoy.client.post(PATH, json={}, headers=OWN_CLAIMS).status_code == 401
    assert (queued(picker, "chat", 10), queued(picker, "batch", -1), len(server.requests)) == (1, 2, 3)
    assert "REPLACE-ME" not in str([request.headers for request in server.requests]) + envoy.log()


def encoded(data):
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def jwt(key=SIGNING_KEY, **claims):
    parts = {"alg": "HS256", "typ": "JWT"}, {"iss": "my-issuer", "aud": "inference"} | claims
    signed = ".".join(encoded(json.dumps(part).encode()) for part in parts)
    return f"{signed}.{encoded(hmac.digest(key, signed.encode(), 'sha256'))}"


def test_jwt_claims_become_a_tenant_and_a_priority(picker, server, tmp_path):
    server.requests.clear()
    keys = tmp_path / "jwks.json"
    keys.write_text(json.dumps({"keys": [{"kty": "oct", "alg": "HS256", "k": encoded(SIGNING_KEY)}]}))
    with running(EXAMPLES["tenants-jwt"][1], picker, jwks_path=str(keys)) as envoy:
        ask_openai(envoy, jwt(tenant="ana", tier="chat"))
        ask_anthropic(envoy, jwt(tenant="ben", tier="batch"))
        ask_openai(envoy, jwt(tenant="cy"))
        for token in jwt(b"another key", tenant="ana"), jwt(tenant="ana", exp=1), "not-a-token":
            with pytest.raises(openai.AuthenticationError):
                ask_openai(envoy, token)
    assert [queued(picker, *flow) for flow in (("ana", 10), ("ben", -1), ("cy", 0))] == [1, 1, 1]
    assert len(server.requests) == 3


def test_the_bodys_model_reaches_its_own_pool(picker, server):
    server.requests.clear()
    with (
        ModelServer() as other,
        Picker("--endpoints", other.address) as second,
        running(EXAMPLES["two-pools"][1], picker, second) as envoy,
    ):
        for model in "model-a", "model-b":
            ask_openai(envoy, "none", model)
            ask_anthropic(envoy, "none", model)
        # The model comes last in a body that is larger than Envoy's default buffer, and that has no content type.
        large = json.dumps({"prompt": "word " * 1_000_000, "model": "model-b"}).encode()
        assert envoy.client.post(PATH, content=large).status_code == 200
        assert other.requests[-1].body == large
        assert [request.json()["model"] for request in server.requests] == ["model-a"] * 2
        assert [request.json()["model"] for request in other.requests] == ["model-b"] * 3

        with pytest.raises(openai.NotFoundError, match="no pool serves this model"):
            ask_openai(envoy, "none", "model-c")
        assert envoy.client.get("/v1/models").headers["x-inference-address"] == server.address
