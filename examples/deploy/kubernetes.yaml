# Three replicas of a root that runs elsewhere. They need a Secret named qs with the keys tokens,
# upstream-token, tls.crt, tls.key and ca.crt. Changes to it take effect without a restart.
# Replicas need no `qs init`. For a root, run it once as a Job on the root's volume claim: as an init
# container, it would start an empty root whenever the claim is lost.
apiVersion: v1
kind: ConfigMap
metadata:
  name: qs
data:
  qs.yaml: |
    role: replica
    dir: /var/lib/qs/data
    upstream: [root.example.net:7400]
    listen: 0.0.0.0:7400
    http-listen: 0.0.0.0:7401
    admin-listen: 0.0.0.0:7402
    memory: 1GiB
    token-file: /etc/qs/secret/tokens
    upstream-token-file: /etc/qs/secret/upstream-token
    tls-cert: /etc/qs/secret/tls.crt
    tls-key: /etc/qs/secret/tls.key
    tls-ca: /etc/qs/secret/ca.crt
---
apiVersion: v1
kind: Service
metadata:
  name: qs
spec:
  clusterIP: None
  selector: {app: qs}
  # The admin port has no authentication, so it stays off the Service.
  ports:
    - {name: grpc, port: 7400}
    - {name: http, port: 7401}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: qs
spec:
  serviceName: qs
  replicas: 3
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: qs}
  template:
    metadata:
      labels: {app: qs}
    spec:
      # Longer than shutdown-drain and shutdown-grace together.
      terminationGracePeriodSeconds: 45
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: qs
          image: qs:0.2.0
          args: [serve, --config, /etc/qs/config/qs.yaml]
          ports:
            - {name: grpc, containerPort: 7400}
            - {name: http, containerPort: 7401}
            - {name: admin, containerPort: 7402}
          livenessProbe:
            httpGet: {path: /healthz, port: admin}
            periodSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin}
            periodSeconds: 2
            failureThreshold: 2
          resources:
            requests: {cpu: 500m, memory: 2Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: data, mountPath: /var/lib/qs}
            - {name: config, mountPath: /etc/qs/config, readOnly: true}
            - {name: secret, mountPath: /etc/qs/secret, readOnly: true}
      volumes:
        - name: config
          configMap: {name: qs}
        - name: secret
          secret: {secretName: qs, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: qs
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: qs}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: qs
spec:
  podSelector:
    matchLabels: {app: qs}
  policyTypes: [Ingress]
  ingress:
    # The data ports authenticate their clients.
    - ports:
        - {port: 7400}
        - {port: 7401}
    # Only Prometheus reaches the admin port. The kubelet's probes are always let through.
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: monitoring}
      ports:
        - {port: 7402}
