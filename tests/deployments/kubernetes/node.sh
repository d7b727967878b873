#!/bin/sh
# Runs one node's services, in namespaces that the caller has made. Usage: node.sh NAME SETTINGS_FOLDER LOGS
set -eu
hostname "$1"
for folder in /run/containerd /var/lib/containerd /var/lib/kubelet /var/lib/cni /var/log; do
    mkdir -p "$folder" "/nodes/$1$folder"
    mount --bind "/nodes/$1$folder" "$folder"
done
mount --bind "$2/cni" /etc/cni/net.d
mount --make-rshared /
mkdir "/sys/fs/cgroup/$1"
echo +cpu +cpuset +memory +hugetlb +pids > /sys/fs/cgroup/cgroup.subtree_control
sysctl --quiet net.ipv4.ip_forward=1

containerd --config "$2/containerd.toml" > "$3/$1-containerd.log" 2>&1 &
kube-proxy --config "$2/kube-proxy.json" > "$3/$1-kube-proxy.log" 2>&1 &
until [ -S /run/containerd/containerd.sock ]; do sleep 0.5; done
exec kubelet --config "$2/kubelet.json" --kubeconfig /root/.kube/config
