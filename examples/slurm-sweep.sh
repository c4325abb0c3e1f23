#!/bin/bash
# A sweep on a Slurm cluster, as eight jobs with one GPU each:
#
#     sbatch examples/slurm-sweep.sh SWEEP.toml --out DIR
#
# The jobs inherit your environment, so activate the one with fedshift first. Every node must see DIR and the data.
# Submit it again to resume what the time limit cut short.
#
#SBATCH --job-name=fedshift
#SBATCH --array=1-8
#SBATCH --gpus=1
#SBATCH --cpus-per-task=8
#SBATCH --mem=32G
#SBATCH --time=24:00:00
set -euo pipefail

# The end of --array above. It is not read from Slurm, so that `sbatch --array=3` repeats the same third shard.
shards=8

exec fedshift sweep "$@" --shard "$SLURM_ARRAY_TASK_ID/$shards"
