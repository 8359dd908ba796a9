# The head: a Job, so that it ends with the run. A pod that replaces another resumes from the volume.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: repertory-runs
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: v1
kind: Service
metadata:
  name: repertory-head
spec:
  selector: {app: repertory, role: head}
  ports:
    - {name: gateway, port: 7000, targetPort: gateway}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: repertory-head
spec:
  backoffLimit: 10
  podReplacementPolicy: Failed   # only once the last pod has saved and let go of the run
  podFailurePolicy:
    rules:
      - action: Ignore           # an eviction does not count against backoffLimit
        onPodConditions: [{type: DisruptionTarget, status: "True"}]
      - action: FailJob          # a bad config does not get better
        onExitCodes: {operator: In, values: [2]}
  template:
    metadata:
      labels: {app: repertory, role: head}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: 360   # for the last checkpoint, with its replay
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, fsGroupChangePolicy: OnRootMismatch}
      containers:
        - name: head
          image: repertory:latest
          imagePullPolicy: IfNotPresent
          workingDir: /mnt/runs
          args:
            - sh
            - -c
            - |
              if grep -Eqs '"status": "(solved|finished)"' run/summary.json; then
                exec repertory status run
              elif [ -e run/config.yaml ]; then
                exec repertory launch --resume run
              fi
              exec repertory launch /mnt/config/run.yaml run_dir=run \
                cluster.listen=tcp://0.0.0.0:7000 cluster.key=/mnt/key/cluster.key
          ports:
            - {name: gateway, containerPort: 7000}
          resources:
            requests: {cpu: "2", memory: 2Gi}
            limits: {memory: 2Gi}
          startupProbe:
            tcpSocket: {port: gateway}
            periodSeconds: 2
            failureThreshold: 300
          readinessProbe:
            tcpSocket: {port: gateway}
            periodSeconds: 5
          livenessProbe:         # the launcher restarts its own actors, and rewrites this file twice a second
            exec:
              command: [sh, -c, "find /mnt/runs/run/status.json -mmin -2 | grep -q ."]
            periodSeconds: 30
            timeoutSeconds: 10
          volumeMounts:
            - {name: runs, mountPath: /mnt/runs}
            - {name: config, mountPath: /mnt/config, readOnly: true}
            - {name: key, mountPath: /mnt/key, readOnly: true}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: repertory-runs}
        - name: config
          configMap: {name: repertory-config}
        - name: key
          secret: {secretName: repertory-key, defaultMode: 288}   # 0440
