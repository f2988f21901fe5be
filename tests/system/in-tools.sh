#!/usr/bin/env bash
# Runs a program of the tools tree: in-tools.sh TREE FOLDER PROGRAM...
# It sees FOLDER at the same path. Killing this script kills everything that it started.
set -euo pipefail

if (($$ != 1)); then
  # systemd-nspawn wants a control group of its own.
  [[ -z ${CGROUP:-} ]] || echo $$ >"$CGROUP/cgroup.procs"
  exec unshare --mount --cgroup --pid --kill-child "$0" "$@"
fi

tree=$1 folder=$2
shift 2
# The cached tree stays as it is; a layer in memory takes the mount point, wherever FOLDER lies.
mount -t tmpfs tmpfs "$tree/mnt"
cd "$tree/mnt"
mkdir upper scratch root
mount -t overlay -o lowerdir=..,upperdir=upper,workdir=scratch overlay root
cd root
mount --rbind /dev dev
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t cgroup2 cgroup2 sys/fs/cgroup
for scratch in run tmp var/tmp; do
  mount -t tmpfs tmpfs "$scratch"
done
mkdir -p run/old ".$folder"
mount --bind "$folder" ".$folder"
pivot_root . run/old
export PATH=/usr/sbin:/usr/bin
hash -r
umount --lazy /run/old
cd "$folder"
exec "$@"
