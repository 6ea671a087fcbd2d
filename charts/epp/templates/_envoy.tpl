{{/* Generated from src/epp/tools/envoy by `make envoy-configs`. */}}
{{- define "epp.envoy" -}}
{{- $f := include "epp.facts" . | fromJson }}
{{- $sidecar := .Values.inferenceExtension.sidecar }}
{{- $envoy := $sidecar.envoy }}
{{- $minor := regexFind ":[a-z-]*1\\.[0-9]+" (toString $sidecar.image) | splitList "." | last }}
{{- if ge (atoi $minor) 37 -}}
static_resources:
  listeners:
  - name: inference
    address:
      socket_address:
{{- if eq $envoy.address "::" }}
        address: '::'
{{- else }}
        address: {{ quote $envoy.address }}
{{- end }}
        port_value: {{ $envoy.port }}
{{- if eq $envoy.address "::" }}
        ipv4_compat: true
{{- end }}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: inference
          use_remote_address: true
          preserve_external_request_id: false
          always_set_request_id_in_response: true
          stream_idle_timeout: 86400s
          early_header_mutation_extensions:
          - name: envoy.http.early_header_mutation.header_mutation
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations:
              - remove: x-gateway-destination-endpoint
              - remove: x-gateway-destination-endpoint-subset
              - remove: x-gateway-destination-endpoint-served
              - remove: x-prefiller-host-port
              - remove: x-encoder-hosts-ports
              - remove: x-kv-cache-source-host-port
              - remove: x-data-parallel-host-port
{{- if $envoy.stripControlHeaders }}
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
{{- end }}
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                json_format:
                  time: '%START_TIME%'
                  request_id: '%REQ(X-REQUEST-ID)%'
                  client: '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%'
                  method: '%REQ(:METHOD)%'
                  path: '%PATH(NQ)%'
                  status: '%RESPONSE_CODE%'
                  flags: '%RESPONSE_FLAGS%'
                  details: '%RESPONSE_CODE_DETAILS%'
                  endpoint: '%UPSTREAM_HOST%'
                  attempts: '%UPSTREAM_REQUEST_ATTEMPT_COUNT%'
                  duration_ms: '%DURATION%'
                  request_bytes: '%BYTES_RECEIVED%'
                  response_bytes: '%BYTES_SENT%'
          common_http_protocol_options:
            max_requests_per_connection: 1
          drain_timeout: 1s
          route_config:
            virtual_hosts:
            - name: pool
              domains:
              - '*'
              routes:
              - name: epp-fallbacks
                match:
                  prefix: /
                route:
                  cluster: model_servers
                  timeout: 0s
                  retry_policy:
                    retry_on: connect-failure,reset-before-request
                    num_retries: 2
                request_body_buffer_limit: 134217728
          http_filters:
          - name: envoy.filters.http.ext_proc
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
              grpc_service:
                envoy_grpc:
                  cluster_name: picker
              processing_mode:
                request_header_mode: SEND
                request_body_mode: FULL_DUPLEX_STREAMED
                request_trailer_mode: SEND
                response_header_mode: SEND
{{- if not $envoy.responseBodies }}
                response_body_mode: NONE
{{- else }}
                response_body_mode: FULL_DUPLEX_STREAMED
{{- end }}
                response_trailer_mode: SEND
              failure_mode_allow: false
              message_timeout: 1000s
              request_attributes:
              - xds.route_name
              response_attributes:
              - upstream.address
          - name: envoy.filters.http.header_to_metadata
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.header_to_metadata.v3.Config
              request_rules:
              - header: x-gateway-destination-endpoint
                on_header_present:
                  metadata_namespace: epp.attempts
                  key: attempt_1
                  regex_value_rewrite:
                    pattern:
                      regex: ^(?:[^,]*,){0,0}([^,]*).*$
                    substitution: \1
              - header: x-gateway-destination-endpoint
                on_header_present:
                  metadata_namespace: epp.attempts
                  key: attempt_2
                  regex_value_rewrite:
                    pattern:
                      regex: ^(?:[^,]*,){0,1}([^,]*).*$
                    substitution: \1
              - header: x-gateway-destination-endpoint
                on_header_present:
                  metadata_namespace: epp.attempts
                  key: attempt_3
                  regex_value_rewrite:
                    pattern:
                      regex: ^(?:[^,]*,){0,2}([^,]*).*$
                    substitution: \1
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
  - name: readiness
    address:
      socket_address:
{{- if eq $envoy.address "::" }}
        address: '::'
{{- else }}
        address: {{ quote $envoy.address }}
{{- end }}
        port_value: {{ $envoy.readinessPort }}
{{- if eq $envoy.address "::" }}
        ipv4_compat: true
{{- end }}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: readiness
          route_config:
            virtual_hosts:
            - name: pool
              domains:
              - '*'
              routes:
              - match:
                  path: /ready
                route:
                  cluster: admin
              - match:
                  path: /stats/prometheus
                route:
                  cluster: admin
          http_filters:
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
  clusters:
  - name: model_servers
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    lb_policy: CLUSTER_PROVIDED
    cluster_type:
      name: envoy.clusters.composite
      typed_config:
        '@type': type.googleapis.com/envoy.extensions.clusters.composite.v3.ClusterConfig
        clusters:
        - name: model_servers_attempt_1
        - name: model_servers_attempt_2
        - name: model_servers_attempt_3
  - name: model_servers_attempt_1
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    original_dst_lb_config:
      metadata_key:
        key: epp.attempts
        path:
        - key: attempt_1
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
{{- if $f.h2c }}
          http2_protocol_options: {}
{{- else }}
          http_protocol_options: {}
{{- end }}
    alt_stat_name: model_servers
  - name: model_servers_attempt_2
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    original_dst_lb_config:
      metadata_key:
        key: epp.attempts
        path:
        - key: attempt_2
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
{{- if $f.h2c }}
          http2_protocol_options: {}
{{- else }}
          http_protocol_options: {}
{{- end }}
    alt_stat_name: model_servers
  - name: model_servers_attempt_3
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    original_dst_lb_config:
      metadata_key:
        key: epp.attempts
        path:
        - key: attempt_3
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
{{- if $f.h2c }}
          http2_protocol_options: {}
{{- else }}
          http_protocol_options: {}
{{- end }}
    alt_stat_name: model_servers
  - name: picker
{{- if $f.tls }}
    connect_timeout: 30s
{{- else }}
    connect_timeout: 5s
{{- end }}
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    load_assignment:
      cluster_name: picker
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: {{ $f.grpcPort }}
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            max_outbound_frames: 1000000
            max_outbound_control_frames: 200000
{{- if $f.tls }}
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        '@type': type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        common_tls_context:
          alpn_protocols:
          - h2
          tls_params:
            tls_maximum_protocol_version: TLSv1_3
{{- end }}
  - name: admin
    load_assignment:
      cluster_name: admin
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: {{ $envoy.adminPort }}
overload_manager:
  resource_monitors:
  - name: envoy.resource_monitors.global_downstream_max_connections
    typed_config:
      '@type': type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
      max_active_downstream_connections: 100000
admin:
  address:
    socket_address:
      address: 127.0.0.1
      port_value: {{ $envoy.adminPort }}
{{- else -}}
static_resources:
  listeners:
  - name: inference
    address:
      socket_address:
{{- if eq $envoy.address "::" }}
        address: '::'
{{- else }}
        address: {{ quote $envoy.address }}
{{- end }}
        port_value: {{ $envoy.port }}
{{- if eq $envoy.address "::" }}
        ipv4_compat: true
{{- end }}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: inference
          use_remote_address: true
          preserve_external_request_id: false
          always_set_request_id_in_response: true
          stream_idle_timeout: 86400s
          early_header_mutation_extensions:
          - name: envoy.http.early_header_mutation.header_mutation
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.http.early_header_mutation.header_mutation.v3.HeaderMutation
              mutations:
              - remove: x-gateway-destination-endpoint
              - remove: x-gateway-destination-endpoint-subset
              - remove: x-gateway-destination-endpoint-served
              - remove: x-prefiller-host-port
              - remove: x-encoder-hosts-ports
              - remove: x-kv-cache-source-host-port
              - remove: x-data-parallel-host-port
{{- if $envoy.stripControlHeaders }}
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
{{- end }}
          access_log:
          - name: envoy.access_loggers.stdout
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.access_loggers.stream.v3.StdoutAccessLog
              log_format:
                json_format:
                  time: '%START_TIME%'
                  request_id: '%REQ(X-REQUEST-ID)%'
                  client: '%DOWNSTREAM_REMOTE_ADDRESS_WITHOUT_PORT%'
                  method: '%REQ(:METHOD)%'
                  path: '%REQ(:PATH)%'
                  status: '%RESPONSE_CODE%'
                  flags: '%RESPONSE_FLAGS%'
                  details: '%RESPONSE_CODE_DETAILS%'
                  endpoint: '%UPSTREAM_HOST%'
                  attempts: '%UPSTREAM_REQUEST_ATTEMPT_COUNT%'
                  duration_ms: '%DURATION%'
                  request_bytes: '%BYTES_RECEIVED%'
                  response_bytes: '%BYTES_SENT%'
          common_http_protocol_options:
            max_requests_per_connection: 1
          drain_timeout: 1s
          route_config:
            virtual_hosts:
            - name: pool
              domains:
              - '*'
              routes:
              - match:
                  prefix: /
                route:
                  cluster: model_servers
                  timeout: 0s
                  retry_policy:
                    retry_on: connect-failure,reset-before-request
                    num_retries: 2
          http_filters:
          - name: envoy.filters.http.ext_proc
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.ext_proc.v3.ExternalProcessor
              grpc_service:
                envoy_grpc:
                  cluster_name: picker
              processing_mode:
                request_header_mode: SEND
                request_body_mode: FULL_DUPLEX_STREAMED
                request_trailer_mode: SEND
                response_header_mode: SEND
{{- if not $envoy.responseBodies }}
                response_body_mode: NONE
{{- else }}
                response_body_mode: FULL_DUPLEX_STREAMED
{{- end }}
                response_trailer_mode: SEND
              failure_mode_allow: false
              message_timeout: 1000s
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
  - name: readiness
    address:
      socket_address:
{{- if eq $envoy.address "::" }}
        address: '::'
{{- else }}
        address: {{ quote $envoy.address }}
{{- end }}
        port_value: {{ $envoy.readinessPort }}
{{- if eq $envoy.address "::" }}
        ipv4_compat: true
{{- end }}
    filter_chains:
    - filters:
      - name: envoy.filters.network.http_connection_manager
        typed_config:
          '@type': type.googleapis.com/envoy.extensions.filters.network.http_connection_manager.v3.HttpConnectionManager
          stat_prefix: readiness
          route_config:
            virtual_hosts:
            - name: pool
              domains:
              - '*'
              routes:
              - match:
                  path: /ready
                route:
                  cluster: admin
              - match:
                  path: /stats/prometheus
                route:
                  cluster: admin
          http_filters:
          - name: envoy.filters.http.router
            typed_config:
              '@type': type.googleapis.com/envoy.extensions.filters.http.router.v3.Router
              suppress_envoy_headers: true
  clusters:
  - name: model_servers
    connect_timeout: 5s
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    type: ORIGINAL_DST
    lb_policy: CLUSTER_PROVIDED
    original_dst_lb_config:
      use_http_header: true
      http_header_name: x-gateway-destination-endpoint
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        common_http_protocol_options:
          idle_timeout: 4s
        explicit_http_config:
{{- if $f.h2c }}
          http2_protocol_options: {}
{{- else }}
          http_protocol_options: {}
{{- end }}
  - name: picker
{{- if $f.tls }}
    connect_timeout: 30s
{{- else }}
    connect_timeout: 5s
{{- end }}
    circuit_breakers:
      thresholds:
      - max_connections: 100000
        max_pending_requests: 100000
        max_requests: 100000
        max_retries: 100000
    load_assignment:
      cluster_name: picker
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: {{ $f.grpcPort }}
    typed_extension_protocol_options:
      envoy.extensions.upstreams.http.v3.HttpProtocolOptions:
        '@type': type.googleapis.com/envoy.extensions.upstreams.http.v3.HttpProtocolOptions
        explicit_http_config:
          http2_protocol_options:
            max_outbound_frames: 1000000
            max_outbound_control_frames: 200000
{{- if $f.tls }}
    transport_socket:
      name: envoy.transport_sockets.tls
      typed_config:
        '@type': type.googleapis.com/envoy.extensions.transport_sockets.tls.v3.UpstreamTlsContext
        common_tls_context:
          alpn_protocols:
          - h2
          tls_params:
            tls_maximum_protocol_version: TLSv1_3
{{- end }}
  - name: admin
    load_assignment:
      cluster_name: admin
      endpoints:
      - lb_endpoints:
        - endpoint:
            address:
              socket_address:
                address: 127.0.0.1
                port_value: {{ $envoy.adminPort }}
overload_manager:
  resource_monitors:
  - name: envoy.resource_monitors.global_downstream_max_connections
    typed_config:
      '@type': type.googleapis.com/envoy.extensions.resource_monitors.downstream_connections.v3.DownstreamConnectionsConfig
      max_active_downstream_connections: 100000
admin:
  address:
    socket_address:
      address: 127.0.0.1
      port_value: {{ $envoy.adminPort }}
{{- end }}
{{- end }}
