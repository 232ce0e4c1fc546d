#!/bin/bash
# An example to edit. `tnsim slurm CONFIG` writes such a script, with the paths and resources filled in.
#SBATCH --job-name=hexagonal_heisenberg
#SBATCH --output=slurm-%j.log
#SBATCH --open-mode=append
#SBATCH --time=12:00:00
#SBATCH --ntasks=1
#SBATCH --cpus-per-task=4
#SBATCH --mem=16384M
#SBATCH --signal=B:USR1@300
#SBATCH --requeue

# Slurm warns only this shell of the time limit, and a shell is deaf while a command is in the foreground.
trap 'kill -USR1 "$run"' USR1
trap 'cancelled=1; kill -USR1 "$run"' TERM
tnsim run configs/hexagonal_heisenberg.yaml &
run=$!
while wait "$run"; kill -0 "$run" 2>/dev/null; do :; done  # a signal cuts a wait short
wait "$run"
status=$?

# 75 is saved but unfinished, and 138 warned before it began. A time-out alone does not requeue a job.
if [[ $status =~ ^(75|138)$ && -z $cancelled && ${SLURM_RESTART_COUNT:-0} -lt 100 ]]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit "$status"
