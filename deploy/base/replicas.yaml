apiVersion: apps/v1
kind: Deployment
metadata: {name: tabstop}
spec:
  # The autoscaler sets the number of replicas.
  selector:
    matchLabels: {app: tabstop}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: tabstop}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "3000"}
    spec:
      # Or the Service named tabstop would set TABSTOP_PORT to a URL.
      enableServiceLinks: false
      automountServiceAccountToken: false
      # The pause before stopping, and then the longest reply.
      terminationGracePeriodSeconds: 330
      securityContext:
        # The image's own user. No other may read the model.
        runAsUser: 1034
        runAsGroup: 1034
        fsGroup: 1034
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tabstop
          image: tabstop
          ports:
            - {name: http, containerPort: 3000}
          env:
            - {name: TABSTOP_API_KEYS_FILE, value: /etc/tabstop/keys}
            - {name: TABSTOP_MAX_TIME, value: "300"}
          resources:
            # tabstop runs as many threads as the CPU limit allows.
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi}
          startupProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /livez, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          lifecycle:
            # New connections hang once the server drains, so the proxy must learn of the stop first.
            preStop:
              exec: {command: [sleep, "15"]}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: keys, mountPath: /etc/tabstop, readOnly: true}
      volumes:
        - name: scratch
          emptyDir: {}
        - name: keys
          secret: {secretName: tabstop-keys}
---
# Headless, so that the proxy sees each ready replica's own address.
apiVersion: v1
kind: Service
metadata: {name: tabstop-replicas}
spec:
  clusterIP: None
  selector: {app: tabstop}
  ports:
    - {name: http, port: 3000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {name: tabstop}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: tabstop}
