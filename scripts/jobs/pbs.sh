#!/bin/bash
# One run under PBS, which resubmits itself until done:  qsub -v CONFIG=my.yaml pbs.sh
# It stops by its own clock, ten minutes before the limit, and so needs no signal.
#PBS -l select=1:ncpus=4:mem=16gb
#PBS -l walltime=12:00:00
#PBS -j oe

cd "$PBS_O_WORKDIR" || exit
tnsim run "$CONFIG" --set run.walltime=11:50:00 --set run.threads=4 --set run.memory=10GiB
status=$?
[ "$status" -eq 75 ] && qsub -v CONFIG "$0"
exit "$status"
