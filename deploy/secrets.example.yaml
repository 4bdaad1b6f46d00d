# The two Secrets that the manifests expect. Make them with kubectl, and keep real ones out of version control:
#   kubectl create secret generic tabstop-keys --from-file=keys
#   kubectl create secret tls tabstop-tls --cert tls.crt --key tls.key
apiVersion: v1
kind: Secret
metadata: {name: tabstop-keys}
stringData:
  keys: |
    # A name and a key on each line. Until there is one, every request is refused.
---
apiVersion: v1
kind: Secret
metadata: {name: tabstop-tls}
type: kubernetes.io/tls
stringData: {tls.crt: "", tls.key: ""}
