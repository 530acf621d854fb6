# Start with `kubectl apply -f FILE`. To run it again, first `kubectl delete -f FILE`.
# It needs a ReadWriteMany PersistentVolumeClaim named trainer-runs.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: fashion
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/name: trainer
      app.kubernetes.io/instance: fashion
  policyTypes:
  - Ingress
  ingress:
  - from:
    - podSelector:
        matchLabels:
          app.kubernetes.io/name: trainer
          app.kubernetes.io/instance: fashion
    ports:
    - protocol: TCP
      port: 2222
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: fashion
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
immutable: true
data:
  config.gin: |
    # A 784-256-128-100-10 network on Fashion-MNIST.
    #   --gin.DATA_DIR=/usr/share/datasets/fashion-mnist
    DATA_DIR = %gin.REQUIRED

    Trainer.train_data = @train/IdxSource()
    Trainer.eval_data = @eval/IdxSource()
    IdxSource.folder = %DATA_DIR
    eval/IdxSource.split = 'eval'

    Trainer.model = @MLP()
    MLP.hidden = [256, 128, 100]

    Trainer.optimizer = @Adam()
    Adam.learning_rate = @CosineDecay()
    CosineDecay.initial_rate = 0.001
    CosineDecay.final_rate = 0.00002
    CosineDecay.decay_steps = 5628  # 12 epochs of 469 batches
    Trainer.batch_size = 128
    Trainer.epochs = 12
    DATA_DIR = '/data'
---
apiVersion: v1
kind: Service
metadata:
  name: fashion
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
  ports:
  - name: grpc
    port: 2222
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-worker
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimitPerIndex: 10000
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 1
        - 2
        - 3
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainer
        app.kubernetes.io/instance: fashion
        app.kubernetes.io/component: worker
        sidecar.istio.io/inject: 'false'
    spec:
      restartPolicy: Never
      subdomain: fashion
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: trainer
        image: registry.example.com/trainer:1
        workingDir: /work
        command:
        - python
        - -m
        - trainer.launchers.keeper
        args:
        - --job=worker
        - --task=$(JOB_COMPLETION_INDEX)
        - --worker_hosts=fashion-worker-0.fashion:2222,fashion-worker-1.fashion:2222
        - --ps_hosts=fashion-ps-0.fashion:2222
        - --train_dir=runs/fashion
        - --gin_file=/etc/trainer/config.gin
        ports:
        - name: grpc
          containerPort: 2222
        env:
        - name: TRAINER_MAX_RESTARTS
          value: '25'
        - name: TRAINER_REPLACEMENT_SECS
          value: '960'
        - name: TRAINER_WORKER_ADDRESS
          value: fashion-worker-{task}.fashion:2222
        - name: TRAINER_CACHE_GB
          value: '9.664'
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: '4'
            memory: 4096Mi
            ephemeral-storage: 10240Mi
          limits:
            cpu: '4'
            memory: 4096Mi
            ephemeral-storage: 10240Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: volume-0
          mountPath: /data
          readOnly: true
        - name: volume-1
          mountPath: /work/runs/fashion
          subPath: runs/fashion
        - name: config
          mountPath: /etc/trainer
          readOnly: true
      volumes:
      - name: tmp
        emptyDir: {}
      - name: volume-0
        persistentVolumeClaim:
          claimName: fashion-mnist
      - name: volume-1
        persistentVolumeClaim:
          claimName: trainer-runs
      - name: config
        configMap:
          name: fashion
      terminationGracePeriodSeconds: 60
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-ps
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimitPerIndex: 10000
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 1
        - 2
        - 3
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainer
        app.kubernetes.io/instance: fashion
        app.kubernetes.io/component: ps
        sidecar.istio.io/inject: 'false'
    spec:
      restartPolicy: Never
      subdomain: fashion
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: trainer
        image: registry.example.com/trainer:1
        workingDir: /work
        command:
        - python
        - -m
        - trainer.launchers.keeper
        args:
        - --job=ps
        - --task=$(JOB_COMPLETION_INDEX)
        - --worker_hosts=fashion-worker-0.fashion:2222,fashion-worker-1.fashion:2222
        - --ps_hosts=fashion-ps-0.fashion:2222
        - --train_dir=runs/fashion
        - --gin_file=/etc/trainer/config.gin
        ports:
        - name: grpc
          containerPort: 2222
        env:
        - name: TRAINER_MAX_RESTARTS
          value: '25'
        - name: TRAINER_REPLACEMENT_SECS
          value: '960'
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: '2'
            memory: 4096Mi
          limits:
            cpu: '2'
            memory: 4096Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: volume-0
          mountPath: /data
          readOnly: true
        - name: volume-1
          mountPath: /work/runs/fashion
          subPath: runs/fashion
        - name: config
          mountPath: /etc/trainer
          readOnly: true
      volumes:
      - name: tmp
        emptyDir: {}
      - name: volume-0
        persistentVolumeClaim:
          claimName: fashion-mnist
      - name: volume-1
        persistentVolumeClaim:
          claimName: trainer-runs
      - name: config
        configMap:
          name: fashion
      terminationGracePeriodSeconds: 60
---
apiVersion: batch/v1
kind: Job
metadata:
  name: fashion-evaluator
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
spec:
  completionMode: Indexed
  completions: 1
  parallelism: 1
  backoffLimitPerIndex: 10000
  maxFailedIndexes: 0
  podFailurePolicy:
    rules:
    - action: Ignore
      onPodConditions:
      - type: DisruptionTarget
        status: 'True'
    - action: FailJob
      onExitCodes:
        operator: In
        values:
        - 1
        - 2
        - 3
  podReplacementPolicy: Failed
  template:
    metadata:
      labels:
        app.kubernetes.io/name: trainer
        app.kubernetes.io/instance: fashion
        app.kubernetes.io/component: evaluator
        sidecar.istio.io/inject: 'false'
    spec:
      restartPolicy: Never
      subdomain: fashion
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: trainer
        image: registry.example.com/trainer:1
        workingDir: /work
        command:
        - python
        - -m
        - trainer.launchers.keeper
        args:
        - --job=evaluator
        - --task=$(JOB_COMPLETION_INDEX)
        - --worker_hosts=fashion-worker-0.fashion:2222,fashion-worker-1.fashion:2222
        - --ps_hosts=fashion-ps-0.fashion:2222
        - --train_dir=runs/fashion
        - --gin_file=/etc/trainer/config.gin
        ports:
        - name: grpc
          containerPort: 2222
        env:
        - name: TRAINER_MAX_RESTARTS
          value: '25'
        - name: TRAINER_REPLACEMENT_SECS
          value: '960'
        terminationMessagePolicy: FallbackToLogsOnError
        resources:
          requests:
            cpu: '1'
            memory: 2048Mi
          limits:
            cpu: '1'
            memory: 2048Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: volume-0
          mountPath: /data
          readOnly: true
        - name: volume-1
          mountPath: /work/runs/fashion
          subPath: runs/fashion
        - name: config
          mountPath: /etc/trainer
          readOnly: true
      volumes:
      - name: tmp
        emptyDir: {}
      - name: volume-0
        persistentVolumeClaim:
          claimName: fashion-mnist
      - name: volume-1
        persistentVolumeClaim:
          claimName: trainer-runs
      - name: config
        configMap:
          name: fashion
      terminationGracePeriodSeconds: 60
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: fashion-tensorboard
  labels:
    app.kubernetes.io/name: trainer
    app.kubernetes.io/instance: fashion
spec:
  replicas: 1
  selector:
    matchLabels:
      app.kubernetes.io/name: tensorboard
      app.kubernetes.io/instance: fashion
  template:
    metadata:
      labels:
        app.kubernetes.io/name: tensorboard
        app.kubernetes.io/instance: fashion
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile:
          type: RuntimeDefault
      containers:
      - name: tensorboard
        image: registry.example.com/trainer:1
        workingDir: /work
        command:
        - tensorboard
        args:
        - --logdir=runs/fashion
        - --host=127.0.0.1
        - --port=6006
        resources:
          requests:
            cpu: '0.5'
            memory: 2048Mi
          limits:
            cpu: '0.5'
            memory: 2048Mi
        securityContext:
          allowPrivilegeEscalation: false
          capabilities:
            drop:
            - ALL
          readOnlyRootFilesystem: true
        volumeMounts:
        - name: tmp
          mountPath: /tmp
        - name: volume-0
          mountPath: /data
          readOnly: true
        - name: volume-1
          mountPath: /work/runs/fashion
          subPath: runs/fashion
          readOnly: true
      volumes:
      - name: tmp
        emptyDir: {}
      - name: volume-0
        persistentVolumeClaim:
          claimName: fashion-mnist
      - name: volume-1
        persistentVolumeClaim:
          claimName: trainer-runs
