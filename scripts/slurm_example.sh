#!/bin/bash
# A run that survives time limits and pre-emption:
#   sbatch scripts/slurm_example.sh configs/quickstart.yaml /shared/runs/first [more options for fit]
#SBATCH --job-name=pr2l
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=4
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=8
#SBATCH --time=12:00:00
#SBATCH --requeue
#SBATCH --signal=B:USR1@120
#SBATCH --open-mode=append

set -u
config=$1 run=$2
shift 2
ranks=(--trainer.strategy ddp --trainer.num_nodes "$SLURM_NNODES" --trainer.devices "$SLURM_NTASKS_PER_NODE")

# SLURM requeues a pre-empted job by itself, but not one that reaches its time limit.
trap 'scontrol requeue "$SLURM_JOB_ID"; exit 138' USR1

# In the background, because the shell runs no trap while it waits for a foreground command.
run_step() {
    srun --kill-on-bad-exit lightning "$@" "${ranks[@]}" &
    wait $!
}

# Both commands resume from where an earlier attempt stopped.
run_step fit --config "$config" --trainer.default_root_dir "$run" --ckpt_path last "$@" &&
    run_step test --ckpt_path "$run/last.ckpt"
