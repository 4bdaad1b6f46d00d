# The keys that the replicas accept. Keep real ones out of version control; kubectl makes both Secrets from files:
#   kubectl create secret generic tabstop-keys --from-file=keys
#   kubectl create secret tls tabstop-tls --cert tls.crt --key tls.key
apiVersion: v1
kind: Secret
metadata: {name: tabstop-keys}
stringData:
  keys: |
    # A name and a key on each line. Until there is one, every request is refused.
