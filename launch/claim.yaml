# Where Kubernetes jobs keep their runs. Apply it once in a namespace: it outlives the jobs.
# Add a storageClassName unless the default class supports ReadWriteMany.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: trainer-runs
spec:
  accessModes:
  - ReadWriteMany
  resources:
    requests:
      storage: 20Gi
