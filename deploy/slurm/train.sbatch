#!/bin/bash
# sbatch --nodes 4 --gpus-per-node 8 train.sbatch train.py --your-flags
# Runs torchrun on each node, and requeues the job after a failure that a retry may help. See docs/slurm.md.
#SBATCH --ntasks-per-node=1
#SBATCH --requeue
#SBATCH --open-mode=append

max_restarts=3
first_node=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
export SIDECAR_STOP_AFTER=${SIDECAR_STOP_AFTER:-900}

srun --kill-on-bad-exit \
    sidecar watch --stop-on nan_loss,dataloader_stall,hang -- \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node "${SLURM_GPUS_ON_NODE:-1}" \
    --rdzv-backend c10d --rdzv-endpoint "$first_node:29500" --rdzv-id "$SLURM_JOB_ID" "$@"
status=$?

if ((status == 75 && ${SLURM_RESTART_COUNT:-0} < max_restarts)); then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
