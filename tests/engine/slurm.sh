#!/bin/sh
# A Slurm cluster of two nodes, in a container with no network. Each "GPU" is a file that Slurm can hand out.
set -eu
cat >/etc/slurm/slurm.conf <<END
ClusterName=test
SlurmctldHost=localhost
SlurmUser=root
StateSaveLocation=/var/tmp/slurmctld
SlurmdSpoolDir=/var/tmp/slurmd-%n
SlurmdPidFile=/run/slurmd-%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
NodeName=n1 NodeHostname=localhost Port=6821 CPUs=2 Gres=gpu:1
NodeName=n2 NodeHostname=localhost Port=6822 CPUs=2 Gres=gpu:1
PartitionName=main Nodes=n1,n2 Default=YES State=UP
END
echo 'Name=gpu File=/dev/null' >/etc/slurm/gres.conf
echo 'CgroupPlugin=disabled' >/etc/slurm/cgroup.conf
# Slurm resolves no name on a machine whose only address is 127.0.0.1.
ip address add 127.0.0.2/8 dev lo
install -d -o munge /run/munge
mkdir -p /var/tmp/slurmctld /var/tmp/slurmd-n1 /var/tmp/slurmd-n2
runuser -u munge -- munged
slurmctld
slurmd -N n2
exec slurmd -D -N n1
