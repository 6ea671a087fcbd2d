# Keeps clients from choosing their own priority, tenant, latency targets, rank or target model,
# and from choosing a host while the picker is down and the gateway fails open.
# An HTTPRoute's RequestHeaderModifier cannot: Envoy applies it after the picker has read the request.
apiVersion: networking.istio.io/v1alpha3
kind: EnvoyFilter
metadata:
  name: strip-inference-headers
spec:
  targetRefs:
    - group: gateway.networking.k8s.io
      kind: Gateway
      name: inference-gateway
  configPatches:
    - applyTo: NETWORK_FILTER
      match:
        context: GATEWAY
        listener:
          filterChain:
            filter:
              name: envoy.filters.network.http_connection_manager
      patch:
        operation: MERGE
        value:
          typed_config:
            "@type": type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
            early_header_mutation_extensions:
              - name: envoy.http.early_header_mutation.header_mutation
                typed_config:
                  "@type": type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
                  mutations:
                    - remove: x-gateway-destination-endpoint
                    - remove: x-gateway-destination-endpoint-subset
                    - remove: x-gateway-destination-endpoint-served
                    - remove: x-prefiller-host-port
                    - remove: x-encoder-hosts-ports
                    - remove: x-kv-cache-source-host-port
                    - remove: x-data-parallel-host-port
                    - remove: x-llm-d-inference-objective
                    - remove: x-gateway-inference-objective
                    - remove: x-llm-d-inference-fairness-id
                    - remove: x-gateway-inference-fairness-id
                    - remove: x-llm-d-model-name-rewrite
                    - remove: x-gateway-model-name-rewrite
                    - remove: x-llm-d-slo-ttft-ms
                    - remove: x-slo-ttft-ms
                    - remove: x-llm-d-slo-tpot-ms
                    - remove: x-slo-tpot-ms
                    - remove: x-data-parallel-rank
