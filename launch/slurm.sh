#!/bin/bash
# Trains under Slurm with one task for each GPU, and queues again when the run is interrupted.
# Submit it where `recjax` is on PATH. The arguments go to `recjax train`:
#
#   sbatch --nodes=4 launch/slurm.sh --config=dlrm_kaggle --data=/shared/criteo --workdir=/shared/run
#
#SBATCH --job-name=recjax
#SBATCH --ntasks-per-node=8
#SBATCH --gpus-per-node=8
#SBATCH --cpus-per-task=4
#SBATCH --time=04:00:00
#SBATCH --signal=TERM@300
#SBATCH --requeue
#SBATCH --open-mode=append

# JAX picks a task's GPU by its number on the node, so no task may be bound to a single GPU.
srun --cpus-per-task="${SLURM_CPUS_PER_TASK:-1}" recjax train "$@"
status=$?

# 143: the tasks saved on the signal before the time limit. 3: a host stalled. 75: an outage.
# scancel ends this script too, so a cancelled job does not get here.
if ((status == 143 || status == 3 || status == 75)) && ((${SLURM_RESTART_COUNT:-0} < 20)); then
  scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
