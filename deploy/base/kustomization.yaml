apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [replicas.yaml, autoscaler.yaml, proxy.yaml]
images:
  # Set newName and newTag to those of the image that you pushed.
  - {name: tabstop, newName: tabstop, newTag: latest}
configMapGenerator:
  - name: tabstop-proxy
    files: [haproxy.cfg]
replacements:
  # Notes the proxy's image, for deploy/gpu.
  - source: {kind: Deployment, name: tabstop-proxy, fieldPath: spec.template.spec.containers.0.image}
    targets:
      - select: {kind: Deployment, name: tabstop-proxy}
        fieldPaths: [metadata.annotations.image]
        options: {create: true}
