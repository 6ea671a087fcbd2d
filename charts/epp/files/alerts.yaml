# Prometheus rules for the picker, with `gie` among its --metric-names (the default).
# Every replica reports the whole pool, so pool gauges are combined with min or max, never summed.
# To make each runbook_url a link, put the address of your copy of the manual before it.
groups:
  - name: epp
    rules:
      - alert: EppUnreachable
        expr: (up and on (job, instance) max_over_time(inference_extension_info[1h])) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Prometheus cannot scrape the picker at {{ $labels.instance }}.
          description: The picker is down, or refuses the token. The target's last error says which.
          runbook_url: docs/runbook.md#eppunreachable

      - alert: EppNoEndpoints
        # An idle pool may be at zero, and its first pod takes minutes to start.
        expr: |
          max by (namespace, job, name) (
            inference_pool_ready_pods + epp_stale_endpoints
            unless on (namespace, job, name) max by (namespace, job, name) (max_over_time(epp_needed_replicas[3m])) == 0
          ) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Pool {{ $labels.name }} has requests and no ready endpoint.
          description: They wait or get 503. Check the pool's selector, the pods' readiness and any autoscaler.
          runbook_url: docs/runbook.md#eppnoendpoints

      - alert: EppHighErrorRate
        # Refused requests are not in request_total, and model servers' errors are.
        expr: |
          sum by (namespace, job, model_name) (
            rate(inference_objective_request_error_total{error_code!~"BadRequest|RequestTooLarge"}[5m])
          ) / sum by (namespace, job, model_name) (
            rate(inference_objective_request_total[5m])
            or rate(inference_objective_request_error_total{error_code!="ModelServerError"}[5m])
          ) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model_name }} fail."
          description: The error_code label tells shedding from an empty pool and from model servers' errors.
          runbook_url: docs/runbook.md#epphigherrorrate

      - alert: EppModelNotReady
        # An empty pool has an alert of its own.
        expr: |
          min by (namespace, job, model_name) (
            inference_model_ready and on (namespace, job) inference_pool_ready_pods > 0
          ) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No pod has a target of {{ $labels.model_name }}, and requests for it fail.
          description: Load the adapter, or give that target no weight.
          runbook_url: docs/runbook.md#eppmodelnotready

      - alert: EppEndpointFailing
        expr: max by (namespace, job, endpoint_name) (epp_endpoint_error_ratio) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint_name }} fails {{ $value | humanizePercentage }} of its requests."
          description: The status page gives the cause.
          runbook_url: docs/runbook.md#eppendpointfailing

      - alert: EppSlowEndpoint
        expr: min by (namespace, job, endpoint_name) (1 / epp_endpoint_speed_ratio) > 2.5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.endpoint_name }} is {{ $value | humanize }} times as slow as its pool."
          description: It gets less traffic. Unless its GPU is of a slower kind, check for throttling.
          runbook_url: docs/runbook.md#eppslowendpoint

      - alert: EppSlowFirstToken
        expr: |
          histogram_quantile(0.9, sum by (namespace, job, model_name, le) (
            rate(epp_request_ttft_seconds_bucket{streaming="true"}[5m])
          )) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One in ten streams of {{ $labels.model_name }} waits over 10 s for its first token.
          description: Look for long queues, a full KV cache or a fall in cache hits.
          runbook_url: docs/runbook.md#eppslowfirsttoken

      - alert: EppLongQueues
        expr: max by (namespace, job, name) (inference_pool_average_queue_size) > 50
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Endpoints of pool {{ $labels.name }} each queue over 50 requests on average.
          description: Add model servers, or give less urgent traffic a negative priority so that it is shed.
          runbook_url: docs/runbook.md#epplongqueues

      - alert: EppKvCacheFull
        expr: max by (namespace, job, name) (inference_pool_average_kv_cache_utilization) > 0.9
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The KV caches of pool {{ $labels.name }} are over 90% full.
          description: Model servers will queue and preempt requests. Add model servers.
          runbook_url: docs/runbook.md#eppkvcachefull

      - alert: EppStaleEndpoints
        expr: max by (namespace, job, name) (epp_stale_endpoints) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Pool {{ $labels.name }} has endpoints that cannot be scraped.
          description: They are routed on in-flight counts alone. The log line "cannot scrape" gives the cause.
          runbook_url: docs/runbook.md#eppstaleendpoints

      - alert: EppDiscoverySilent
        expr: max by (namespace, job, instance) (epp_informer_age_seconds) > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The picker at {{ $labels.instance }} has not heard from the API server for minutes.
          description: It routes to the pods that it last knew of.
          runbook_url: docs/runbook.md#eppdiscoverysilent

      - alert: EppNoLeader
        expr: max by (namespace, job) (epp_leader) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of {{ $labels.job }} holds the lease.
          description: Check that the picker's Role allows it to get, create and update Leases.
          runbook_url: docs/runbook.md#eppnoleader

      - alert: EppSharingDown
        expr: epp_sharing_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The picker at {{ $labels.instance }} cannot use the shared store.
          description: It routes without the other replicas' requests, so cache hits fall. Its log says why.
          runbook_url: docs/runbook.md#eppsharingdown

      - alert: EppBypassed
        # A standby exports no such series, and one active replica with traffic clears the others.
        expr: min by (namespace, job) (epp_bypassed_seconds) > 120
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: Pods are busy while the picker of {{ $labels.job }} sees no traffic.
          description: The gateway or some client goes round the picker. `epp doctor` lists what to check.
          runbook_url: docs/runbook.md#eppbypassed

      - alert: EppPicksIgnored
        expr: |
          sum by (namespace, job) (rate(epp_served_endpoint_mismatches_total[5m]))
            / sum by (namespace, job) (rate(epp_requests_finished_total[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The gateway serves {{ $value | humanizePercentage }} of requests from other pods than were picked.
          description: It does not know or cannot reach some pods, or ignores the pick. `epp doctor` names them.
          runbook_url: docs/runbook.md#epppicksignored

      - alert: EppConfigRefused
        expr: max by (namespace, job) (epp_config_refused) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The picker of {{ $labels.job }} refused a change to its config.
          description: The old config is in force, but a new pod will not start. The log and status page say why.
          runbook_url: docs/runbook.md#eppconfigrefused

      - alert: EppPluginFaults
        expr: sum by (namespace, job, plugin_name) (increase(epp_plugin_faults_total[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Plugin {{ $labels.plugin_name }} is failing.
          description: A failing scorer is skipped, and any other plugin fails the request. The log has the trace.
          runbook_url: docs/runbook.md#epppluginfaults

      - alert: EppShedding
        expr: sum by (namespace, job, instance) (rate(epp_shed_requests_total[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: The picker at {{ $labels.instance }} is out of CPU, and refuses {{ $value | humanize }} requests a second.
          description: They get 503, lowest priority first. Give it a whole core, or add replicas.
          runbook_url: docs/runbook.md#eppshedding

      - alert: EppLoopLag
        expr: histogram_quantile(0.9, rate(epp_loop_lag_seconds_bucket[5m])) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Work often waits {{ $value | humanizeDuration }} for the picker at {{ $labels.instance }}.
          description: It is short of CPU, its CPU limit throttles it, or a plugin blocks.
          runbook_url: docs/runbook.md#epplooplag

      - alert: EppCpuSaturated
        expr: (rate(process_cpu_seconds_total[5m]) and on (job, instance) inference_extension_info) > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The picker at {{ $labels.instance }} uses most of the one core that it can use.
          description: Tokens will be delayed. Use the nghttp2 transport, or have Envoy send no response bodies.
          runbook_url: docs/runbook.md#eppcpusaturated
