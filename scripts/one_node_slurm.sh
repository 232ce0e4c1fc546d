#!/usr/bin/env bash
# Test tnsim against a real Slurm: one node on loopback, with all its files in a temporary folder.
# Needs root, .venv from `quickstart.py test`, and Debian's slurmctld, slurmd, slurm-client and munge (or slurm-wlm).
#
#     sudo scripts/one_node_slurm.sh [arguments for pytest]
set -euo pipefail
cd "$(dirname "$0")/.."
home=$(mktemp -d)
chmod 755 "$home"
trap 'kill $(jobs -p) 2>/dev/null; wait; rm -rf "$home"' EXIT
export SLURM_CONF=$home/slurm.conf

echo CgroupPlugin=cgroup/v1 >"$home/cgroup.conf"
cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$(hostname -s)(127.0.0.1)
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmctldPort=16817
SlurmdPort=16818
SlurmUser=root
AuthInfo=cred_expire=10,socket=$home/munge.socket
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerParameters=batch_sched_delay=0,sched_interval=1
SlurmdParameters=config_overrides
StateSaveLocation=$home/state
SlurmdSpoolDir=$home/spool
SlurmctldPidFile=$home/slurmctld.pid
SlurmdPidFile=$home/slurmd.pid
NodeName=node NodeHostname=$(hostname -s) NodeAddr=127.0.0.1 CPUs=4 RealMemory=16000
PartitionName=main Nodes=node Default=YES State=UP
CONF

mungekey --create --keyfile "$home/munge.key"
munged --foreground --force --key-file "$home/munge.key" --socket "$home/munge.socket" \
    --pid-file "$home/munge.pid" --seed-file "$home/munge.seed" >"$home/munge.log" 2>&1 &
sleep 1
slurmctld -D >"$home/slurmctld.log" 2>&1 &
slurmd -D -N node >"$home/slurmd.log" 2>&1 &
for _ in $(seq 30); do
    [ "$(sinfo --noheader --format %t 2>/dev/null)" = idle ] && break
    sleep 1
done
[ "$(sinfo --noheader --format %t)" = idle ] || { tail "$home"/*.log; exit 1; }
"${PYTHON:-.venv/bin/python}" -m pytest tests/studies/on_slurm.py "$@"
