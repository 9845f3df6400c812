# The daily commands of the peer in kubernetes.yaml: kubectl apply -f deploy/cronjobs.yaml
apiVersion: v1
kind: List
items:
  - apiVersion: v1
    kind: PersistentVolumeClaim
    metadata: {name: peer-backups}
    spec:
      accessModes: [ReadWriteOnce]
      resources:
        requests: {storage: 30Gi} # the last backup, the next, and a copy of the ledger
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: peer-publish}
    spec:
      schedule: "0 1 * * *"
      concurrencyPolicy: Forbid
      jobTemplate:
        spec: &job
          backoffLimit: 0
          activeDeadlineSeconds: 7200
          template:
            spec: &pod
              restartPolicy: Never
              automountServiceAccountToken: false
              enableServiceLinks: false
              # SQLite's locks hold only among the processes of one machine.
              affinity:
                podAffinity:
                  requiredDuringSchedulingIgnoredDuringExecution:
                    - topologyKey: kubernetes.io/hostname
                      labelSelector:
                        matchLabels: {app.kubernetes.io/name: peermarket}
              securityContext:
                runAsNonRoot: true
                runAsUser: 10001
                fsGroup: 10001
                fsGroupChangePolicy: OnRootMismatch
                seccompProfile: {type: RuntimeDefault}
              volumes:
                - {name: state, persistentVolumeClaim: {claimName: state-peer-0}}
                - {name: backups, persistentVolumeClaim: {claimName: peer-backups}}
                - {name: tmp, emptyDir: {}}
              containers:
                - &container
                  name: peer
                  image: peermarket:0.3.0
                  command: [peer, publish, "--yes"]
                  resources:
                    requests: {cpu: 100m, memory: 256Mi}
                    limits: {memory: 2Gi}
                  securityContext:
                    allowPrivilegeEscalation: false
                    readOnlyRootFilesystem: true
                    capabilities: {drop: [ALL]}
                  volumeMounts:
                    - {name: state, mountPath: /var/lib/peermarket}
                    - {name: backups, mountPath: /var/backups/peermarket}
                    - {name: tmp, mountPath: /tmp}
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: peer-settle}
    spec:
      schedule: "0 2 * * *"
      concurrencyPolicy: Forbid
      jobTemplate:
        spec:
          <<: *job
          template:
            spec:
              <<: *pod
              containers:
                - <<: *container
                  command: [peer, settle]
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: peer-backup}
    spec:
      schedule: "0 3 * * *"
      concurrencyPolicy: Forbid
      jobTemplate:
        spec:
          <<: *job
          template:
            spec:
              <<: *pod
              containers:
                - <<: *container
                  command: [peer, backup, /var/backups/peermarket/home.tar]
  - apiVersion: batch/v1
    kind: CronJob
    metadata: {name: peer-update}
    spec:
      schedule: "0 6 * * *"
      suspend: true # until this peer has bought a model
      concurrencyPolicy: Forbid
      jobTemplate:
        spec:
          <<: *job
          template:
            spec:
              <<: *pod
              containers:
                - <<: *container
                  command: [peer, update, -o, /var/lib/peermarket/forecasts.csv]
