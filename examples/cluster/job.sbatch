#!/bin/bash
#SBATCH --job-name=roll-call
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=00:05:00

# Submit from this folder, with rpcfast's environment active: sbatch job.sbatch
# The nodes share the secret in ~/.config/rpcfast/secret. Without a shared home folder,
# export RPCFAST_SECRET before you submit.

# Jobs that share a node need different ports.
export MASTER_PORT=${MASTER_PORT:-$((20000 + SLURM_JOB_ID % 10000))}
srun python roll_call.py
