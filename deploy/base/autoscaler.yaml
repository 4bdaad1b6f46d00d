# Needs an adapter, such as prometheus-adapter, that offers tabstop_queue_length as a metric of pods.
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata: {name: tabstop}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: tabstop}
  minReplicas: 2
  maxReplicas: 10
  metrics:
    - type: Pods
      pods:
        metric: {name: tabstop_queue_length}
        target: {type: AverageValue, averageValue: "4"}
  behavior:
    # A replica that goes takes its users' caches with it.
    scaleDown: {stabilizationWindowSeconds: 900}
