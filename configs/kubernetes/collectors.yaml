# Scale at any time:  kubectl scale deployment repertory-collectors --replicas 16
apiVersion: apps/v1
kind: Deployment
metadata:
  name: repertory-collectors
spec:
  replicas: 2
  strategy: {type: Recreate}   # a rolling update would wait for a head, since no pod is ready without one
  selector:
    matchLabels: {app: repertory, role: collectors}
  template:
    metadata:
      labels: {app: repertory, role: collectors}
    spec:
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      containers:
        - name: collectors
          image: repertory:latest
          imagePullPolicy: IfNotPresent
          workingDir: /mnt/config   # where the config's modules are found
          args: [repertory, attach, "tcp://repertory-head:7000", --key, /mnt/key/cluster.key, --collectors, "2", --wait]
          resources:
            requests: {cpu: "2", memory: 1Gi}
            limits: {memory: 1Gi}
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
