#!/bin/sh
# A one-node Slurm cluster, in a container with no network. Its one "GPU" is a file that Slurm can hand out.
set -eu
cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/var/tmp/slurmctld
SlurmdSpoolDir=/var/tmp/slurmd
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=localhost CPUs=2 Gres=gpu:1
PartitionName=main Nodes=localhost Default=YES State=UP
END
echo 'Name=gpu File=/dev/null' >/etc/slurm/gres.conf
echo 'CgroupPlugin=disabled' >/etc/slurm/cgroup.conf
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
install -d -o munge /run/munge
mkdir -p /var/tmp/slurmctld /var/tmp/slurmd
runuser -u munge -- munged
slurmctld
exec slurmd -D
