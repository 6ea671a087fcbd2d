# Scales a Deployment of model servers on the picker's demand, through prometheus-adapter.yaml. Use this or keda.yaml.
# Set the Deployment's name, the most replicas and the pool's name.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: vllm
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: vllm}
  # 0 works too, where the cluster has the feature gate HPAScaleToZero.
  minReplicas: 1
  maxReplicas: 8
  metrics:
    - type: External
      external:
        metric:
          name: epp_needed_replicas
          selector:
            matchLabels: {name: vllm}
        # How full to keep each pod. The rest takes the growth while new pods start.
        target: {type: AverageValue, averageValue: 600m}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 120
