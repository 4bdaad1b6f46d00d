apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, autoscaler.yaml, proxy.yaml]
images:
  # Point this at the image that you pushed.
  - {name: tabstop, newTag: latest}
configMapGenerator:
  - name: tabstop-proxy
    files: [haproxy.cfg]
