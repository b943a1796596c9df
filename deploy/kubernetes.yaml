# A Dask scheduler, workers and one fit, in a namespace of their own.
# Set the image, the volume and the fit's arguments, then: kubectl apply -f kubernetes.yaml
# Dashboard: kubectl -n dtensor port-forward deployment/scheduler 8787
#
# The scheduler has no password, and runs whatever it is sent. It has only a cluster-internal
# address, and the NetworkPolicy admits only this namespace, if your network plugin enforces it.
# Checked: against the Kubernetes schemas only. Not run.
apiVersion: v1
kind: Namespace
metadata: {name: dtensor}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: own-pods-only, namespace: dtensor}
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {}}]
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata: {name: data, namespace: dtensor}
spec:
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 2Ti}
---
apiVersion: v1
kind: Service
metadata: {name: scheduler, namespace: dtensor}
spec:
  type: ClusterIP
  selector: {role: scheduler}
  ports: [{port: 8786}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: scheduler, namespace: dtensor}
spec:
  selector:
    matchLabels: {role: scheduler}
  template:
    metadata:
      labels: {role: scheduler}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: scheduler
          image: dtensor:local
          command: [dask, scheduler, --port=8786, "--dashboard-address=127.0.0.1:8787"]
          resources:
            requests: {cpu: "1", memory: 2G}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: workers, namespace: dtensor}
spec:
  replicas: 16
  selector:
    matchLabels: {role: worker}
  template:
    metadata:
      labels: {role: worker}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: worker
          image: dtensor:local
          command:
            - dask
            - worker
            - tcp://scheduler:8786
            - --nthreads=1
            - --memory-limit=2GB
            - --dashboard-address=127.0.0.1:0
          resources:
            requests: {cpu: "1", memory: 2G}
            limits: {memory: 2500M}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
---
apiVersion: batch/v1
kind: Job
metadata: {name: fit, namespace: dtensor}
spec:
  backoffLimit: 20 # each new pod carries on from the checkpoint
  template:
    spec:
      restartPolicy: Never
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: fit
          image: dtensor:local
          command:
            - dtensor
            - tucker
            - /data/tensor.zarr
            - --rank=20
            - --output=/data/model.zarr
            - --checkpoint=/data/fit.checkpoint
            - --scheduler=tcp://scheduler:8786
          resources:
            requests: {cpu: "1", memory: 4G}
          volumeMounts: [{name: data, mountPath: /data}]
      volumes: [{name: data, persistentVolumeClaim: {claimName: data}}]
