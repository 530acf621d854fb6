# Start or resume with `docker compose -f FILE up`. `down` keeps the run; `down -v` deletes it.
# Docker's restart policies would also retry exit codes 1 to 3, so each container's entry point
# restarts its own task, on codes from 128.
name: fashion
services:
  worker-0:
    image: trainer
    working_dir: /work
    init: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: /usr/share/datasets/fashion-mnist
      target: /data
      read_only: true
    - type: volume
      source: run-fashion-315b9a25
      target: /work/runs/fashion
      read_only: false
      volume:
        nocopy: true
    - type: volume
      source: run-fashion-315b9a25
      target: /volume
    hostname: worker-0
    entrypoint:
    - python
    - -m
    - trainer.launchers.keeper
    command:
    - --job=worker
    - --task=0
    - --worker_hosts=worker-0:2222,worker-1:2222
    - --ps_hosts=ps-0:2222
    - --train_dir=runs/fashion
    - --gin_file=/etc/trainer/config.gin
    environment:
      TRAINER_MAX_RESTARTS: '25'
    configs:
    - source: gin
      target: /etc/trainer/config.gin
    networks:
    - cluster
    restart: 'no'
    stop_grace_period: '60s'
  worker-1:
    image: trainer
    working_dir: /work
    init: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: /usr/share/datasets/fashion-mnist
      target: /data
      read_only: true
    - type: volume
      source: run-fashion-315b9a25
      target: /work/runs/fashion
      read_only: false
      volume:
        nocopy: true
    - type: volume
      source: run-fashion-315b9a25
      target: /volume
    hostname: worker-1
    entrypoint:
    - python
    - -m
    - trainer.launchers.keeper
    command:
    - --job=worker
    - --task=1
    - --worker_hosts=worker-0:2222,worker-1:2222
    - --ps_hosts=ps-0:2222
    - --train_dir=runs/fashion
    - --gin_file=/etc/trainer/config.gin
    environment:
      TRAINER_MAX_RESTARTS: '25'
    configs:
    - source: gin
      target: /etc/trainer/config.gin
    networks:
    - cluster
    restart: 'no'
    stop_grace_period: '60s'
  ps-0:
    image: trainer
    working_dir: /work
    init: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: /usr/share/datasets/fashion-mnist
      target: /data
      read_only: true
    - type: volume
      source: run-fashion-315b9a25
      target: /work/runs/fashion
      read_only: false
      volume:
        nocopy: true
    - type: volume
      source: run-fashion-315b9a25
      target: /volume
    hostname: ps-0
    entrypoint:
    - python
    - -m
    - trainer.launchers.keeper
    command:
    - --job=ps
    - --task=0
    - --worker_hosts=worker-0:2222,worker-1:2222
    - --ps_hosts=ps-0:2222
    - --train_dir=runs/fashion
    - --gin_file=/etc/trainer/config.gin
    environment:
      TRAINER_MAX_RESTARTS: '25'
    configs:
    - source: gin
      target: /etc/trainer/config.gin
    networks:
    - cluster
    restart: 'no'
    stop_grace_period: '60s'
  evaluator-0:
    image: trainer
    working_dir: /work
    init: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: /usr/share/datasets/fashion-mnist
      target: /data
      read_only: true
    - type: volume
      source: run-fashion-315b9a25
      target: /work/runs/fashion
      read_only: false
      volume:
        nocopy: true
    - type: volume
      source: run-fashion-315b9a25
      target: /volume
    hostname: evaluator-0
    entrypoint:
    - python
    - -m
    - trainer.launchers.keeper
    command:
    - --job=evaluator
    - --task=0
    - --worker_hosts=worker-0:2222,worker-1:2222
    - --ps_hosts=ps-0:2222
    - --train_dir=runs/fashion
    - --gin_file=/etc/trainer/config.gin
    environment:
      TRAINER_MAX_RESTARTS: '25'
    configs:
    - source: gin
      target: /etc/trainer/config.gin
    networks:
    - cluster
    restart: 'no'
    stop_grace_period: '60s'
  tensorboard:
    image: trainer
    working_dir: /work
    init: true
    cap_drop:
    - ALL
    security_opt:
    - no-new-privileges:true
    volumes:
    - type: bind
      source: /usr/share/datasets/fashion-mnist
      target: /data
      read_only: true
    - type: volume
      source: run-fashion-315b9a25
      target: /work/runs/fashion
      read_only: true
    entrypoint:
    - tensorboard
    command:
    - --logdir=runs/fashion
    - --host=0.0.0.0
    - --port=6006
    networks:
    - tensorboard
    ports:
    - 127.0.0.1:6006:6006
networks:
  cluster: {}
  tensorboard: {}
volumes:
  run-fashion-315b9a25: {}
configs:
  gin:
    content: |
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
