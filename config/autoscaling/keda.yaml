# Scales a Deployment of model servers on the picker's demand, to and from zero. Use this or hpa.yaml.
# Set the Deployment's name, the most replicas, Prometheus' address, and the query's namespace and pool.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: vllm
spec:
  scaleTargetRef:
    name: vllm
  minReplicaCount: 0
  maxReplicaCount: 8
  # How often KEDA looks for a request while the pool is at zero, and how long it must be idle to go there.
  pollingInterval: 5
  cooldownPeriod: 300
  advanced:
    horizontalPodAutoscalerConfig:
      behavior:
        scaleDown:
          stabilizationWindowSeconds: 120
  triggers:
    - type: prometheus
      metricType: AverageValue
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # Each picker reports its own part.
        query: sum(epp_needed_replicas{namespace="default", name="vllm"})
        # How full to keep each pod. The rest takes the growth while new pods start.
        threshold: "0.6"
        activationThreshold: "0"
        # Otherwise KEDA takes a picker that cannot be scraped for an idle pool.
        ignoreNullValues: "false"
