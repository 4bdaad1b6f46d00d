# One replica for each GPU. Build the image with a CUDA index: see docs/deploy.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [../base]
images:
  # The base has renamed the image by now, so this retags them all. The proxy then gets its own back.
  - {name: ".*", newTag: cuda}
replacements:
  - source: {kind: Deployment, name: tabstop-proxy, fieldPath: metadata.annotations.image}
    targets:
      - select: {kind: Deployment, name: tabstop-proxy}
        fieldPaths: [spec.template.spec.containers.0.image]
patches:
  - patch: |
      apiVersion: apps/v1
      kind: Deployment
      metadata: {name: tabstop}
      spec:
        # There may be no spare GPU for an extra replica during an update.
        strategy:
          rollingUpdate: {maxUnavailable: 1, maxSurge: 0}
        template:
          spec:
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: tabstop
                env:
                  - {name: TABSTOP_DEVICE, value: cuda}
                  # GKE mounts the driver here, and leaves it to the image to look.
                  - {name: LD_LIBRARY_PATH, value: "/usr/local/nvidia/lib64:/usr/local/nvidia/lib"}
                resources:
                  requests: {memory: 16Gi}
                  limits: {memory: 16Gi, nvidia.com/gpu: 1}
  - patch: |
      apiVersion: autoscaling/v2
      kind: HorizontalPodAutoscaler
      metadata: {name: tabstop}
      spec:
        metrics:
          - type: Pods
            pods:
              metric: {name: tabstop_queue_length}
              target: {type: AverageValue, averageValue: "24"}
