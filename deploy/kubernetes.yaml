# One seller. Set the image, the name and the address, then: kubectl apply -f deploy/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: peer
spec:
  # Peers check each other's certificates, so expose this by TCP, never by a proxy that ends TLS.
  selector: {app.kubernetes.io/name: peermarket}
  # A peer whose roster has expired is not ready, and must still be reached by the next version.
  publishNotReadyAddresses: true
  ports:
    - {name: grpc, port: 7401, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: peer
spec:
  serviceName: peer
  replicas: 1 # a second home would be a second draw
  selector:
    matchLabels: {app.kubernetes.io/name: peermarket}
  template:
    metadata:
      labels: {app.kubernetes.io/name: peermarket}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        # Otherwise each mount would make the keys readable by the group.
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: init
          image: peermarket:0.3.0
          env:
            - {name: NAME, value: farm}
            - {name: ADDRESS, value: "peer.default.svc:7401"}
            - {name: LISTEN, value: "0.0.0.0:7401"}
          command:
            - sh
            - -ec
            - |
              [ -e "$PEER_HOME/ledger.sqlite" ] ||
                peer init --name "$NAME" --address "$ADDRESS" --listen "$LISTEN"
          securityContext: &confined
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts: &mounts
            - {name: state, mountPath: /var/lib/peermarket}
            - {name: tmp, mountPath: /tmp}
      containers:
        - name: peer
          image: peermarket:0.3.0
          command: [peer, serve, --json-logs]
          ports:
            - {name: grpc, containerPort: 7401}
          # The kubelet's own gRPC probe has no certificate, so these are signed calls.
          readinessProbe:
            exec: {command: [peer, health]}
            periodSeconds: 30
            timeoutSeconds: 15
          startupProbe:
            tcpSocket: {port: grpc}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            exec: {command: [peer, health, --alive]}
            periodSeconds: 60
            timeoutSeconds: 30
          resources:
            requests: {cpu: 100m, memory: 256Mi}
            limits: {memory: 2Gi}
          securityContext: *confined
          volumeMounts: *mounts
      volumes:
        - {name: tmp, emptyDir: {}}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
