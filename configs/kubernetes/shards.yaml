# Hosts that train too. For two of them, set `learner: {hosts: 3}` and `collector: {count: 1}` in config.yaml, and:
#
#   kubectl scale deployment repertory-shards --replicas 2
apiVersion: apps/v1
kind: Deployment
metadata:
  name: repertory-shards
spec:
  replicas: 0
  strategy: {type: Recreate}   # a rolling update would wait for a head, since no pod is ready without one
  selector:
    matchLabels: {app: repertory, role: shards}
  template:
    metadata:
      labels: {app: repertory, role: shards}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: shard
          image: repertory:latest
          imagePullPolicy: IfNotPresent
          workingDir: /mnt/config   # where the config's modules are found
          args: [repertory, attach, "tcp://repertory-head:7000", --key, /mnt/key/cluster.key, --learner, --collectors, "1", --wait]
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          readinessProbe:           # a connection to port 7000 (hex 1B58) is established (state 01)
            exec:
              command: [sh, -c, "grep -qs ':1B58 01 ' /proc/net/tcp /proc/net/tcp6"]
            periodSeconds: 10
            timeoutSeconds: 5
          volumeMounts:
            - {name: config, mountPath: /mnt/config, readOnly: true}
            - {name: key, mountPath: /mnt/key, readOnly: true}
      volumes:
        - name: config
          configMap: {name: repertory-config}
        - name: key
          secret: {secretName: repertory-key, defaultMode: 288}   # 0440
---
# The learners' ports are not authenticated, so only the run's own pods may reach any port but the gateway's.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: repertory-learners
spec:
  podSelector:
    matchLabels: {app: repertory}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: repertory}
    - ports:
        - {port: 7000, protocol: TCP}
