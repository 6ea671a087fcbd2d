"""Variants of the config for common needs: tenants from API keys or JWTs, and two pools behind one port."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from epp.tools.envoy.config import ProxyConfig
from epp.tools.envoy.parts import Json, extension

_TENANT = "x-llm-d-inference-fairness-id"
_OBJECTIVE = "x-llm-d-inference-objective"
_BODY_NAMESPACE = "epp.body"


@dataclass(frozen=True, slots=True)
class ApiKeyTenants(ProxyConfig):
    """Refuses a request with no known key. The key's owner is its tenant, and names its objective."""

    tenants: Mapping[str, str] = field(default_factory=dict)
    """The tenant of each key."""

    def filters(self) -> list[Json]:
        check = extension(
            "filters.http.api_key_auth",
            "ApiKeyAuth",
            credentials=[{"key": key, "client": tenant} for key, tenant in self.tenants.items()],
            # Where OpenAI's and Anthropic's SDKs put the key.
            key_sources=[{"header": "authorization"}, {"header": "x-api-key"}],
            forwarding={"header": _TENANT, "hide_credentials": True},
        )
        objective = {"append": {"header": {"key": _OBJECTIVE, "value": f"%REQ({_TENANT})%"}}}
        copy = extension(
            "filters.http.header_mutation", "HeaderMutation", mutations={"request_mutations": [objective]}
        )
        return [check, copy, *ProxyConfig.filters(self)]


@dataclass(frozen=True, slots=True)
class JwtTenants(ProxyConfig):
    """Refuses a request with no valid token. Its claim `tenant` is the tenant, and `tier` the objective."""

    issuer: str = ""
    audience: str = ""
    jwks_path: str = ""

    def filters(self) -> list[Json]:
        provider = {
            "issuer": self.issuer,
            "audiences": [self.audience],
            "local_jwks": {"filename": self.jwks_path},
            "from_headers": [{"name": "authorization", "value_prefix": "Bearer "}, {"name": "x-api-key"}],
            "claim_to_headers": [
                {"claim_name": "tenant", "header_name": _TENANT},
                {"claim_name": "tier", "header_name": _OBJECTIVE},
            ],
        }
        check = extension(
            "filters.http.jwt_authn",
            "JwtAuthentication",
            providers={"issuer": provider},
            rules=[{"match": {"prefix": "/"}, "requires": {"provider_name": "issuer"}}],
        )
        return [check, *ProxyConfig.filters(self)]


@dataclass(frozen=True, slots=True)
class PoolsByModel(ProxyConfig):
    """Each of `picker_ports` is the picker of a pool of its own, and the body's `model` chooses among them."""

    models: Sequence[str] = ()
    """The model of each pool. A request that names no model goes to the first."""

    def filters(self) -> list[Json]:
        found = {"metadata_namespace": _BODY_NAMESPACE, "key": "model", "type": "STRING"}
        rules = {
            "rules": [{"selectors": [{"key": "model"}], "on_present": found}],
            # Model servers read JSON under other content types too.
            "allow_content_types_regex": {"regex": ".*"},
            "allow_empty_content_type": True,
        }
        read = extension("filters.http.json_to_metadata", "JsonToMetadata", request_rules=rules)
        return [read, *ProxyConfig.filters(self)]

    def routes(self) -> list[Json]:
        routes = []
        for number, model in enumerate(self.models, 1):
            picker = {"grpc_service": {"envoy_grpc": {"cluster_name": _picker_name(number)}}}
            override = extension("filters.http.ext_proc", "ExtProcPerRoute", overrides=picker)
            (route,) = ProxyConfig.routes(self)
            route["match"] = _model_is({"string_match": {"exact": model}})
            route["typed_per_filter_config"] = {override["name"]: override["typed_config"]}
            routes.append(route)
        return [*routes, self._unknown_model(), *ProxyConfig.routes(self)]

    def clusters(self) -> list[Json]:
        *pool, _ = ProxyConfig.clusters(self)
        ports = enumerate(self.picker_ports, 1)
        return [*pool, *(self.picker_cluster(_picker_name(number), [port]) for number, port in ports)]

    def buffers_bodies(self) -> bool:
        return True

    def _unknown_model(self) -> Json:
        error = {
            "message": "no pool serves this model",
            "type": "invalid_request_error",
            "code": "model_not_found",
        }
        off = extension("filters.http.ext_proc", "ExtProcPerRoute", disabled=True)
        return {
            "match": _model_is({"present_match": True}),
            "direct_response": {"status": 404, "body": {"inline_string": json.dumps({"error": error})}},
            "response_headers_to_add": [
                {
                    "header": {"key": "content-type", "value": "application/json"},
                    "append_action": "OVERWRITE_IF_EXISTS_OR_ADD",
                }
            ],
            "typed_per_filter_config": {off["name"]: off["typed_config"]},
        }


def _picker_name(number: int) -> str:
    return "picker" if number == 1 else f"picker_{number}"


def _model_is(matcher: Json) -> Json:
    model = {"filter": _BODY_NAMESPACE, "path": [{"key": "model"}], "value": matcher}
    return {"prefix": "/", "dynamic_metadata": [model]}
