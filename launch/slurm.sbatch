#!/bin/bash
# Submit with `sbatch FILE`, from a folder that every node shares, with the trainer's
# environment active or PYTHON set to its interpreter. Submit it again to resume.
#SBATCH --job-name=fashion
#SBATCH --output=fashion-%j.log
#SBATCH --open-mode=append
#SBATCH --requeue
#SBATCH --ntasks=4
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=4096M

# The first tasks are workers, the next are ps tasks, and the evaluator is last.
export TRAINER_SLURM_PS=1
export TRAINER_SLURM_EVALUATOR=1
unset TF_CONFIG
# A requeued job keeps its id.
export TRAINER_LAUNCH_ID="slurm-$SLURM_JOB_ID"
# Slurm never restarts a single task, so the keeper does, on exit codes from 128.
export TRAINER_MAX_RESTARTS=25

srun --label --export=ALL --kill-on-bad-exit=1 --wait=0 --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" \
    "${PYTHON:-python}" -m trainer.launchers.keeper \
    --train_dir=runs/fashion \
    --gin_file=fashion_mlp.gin \
    '--gin_bindings=DATA_DIR = '"'"'/usr/share/datasets/fashion-mnist'"'"''
