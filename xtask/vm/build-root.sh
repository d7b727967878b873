#!/bin/sh
# Makes the disk root.img in the current folder, after prepare.sh. It holds a Debian of its own, so that
# none of these services is installed on the host.
set -eu
if [ root.img -nt "$0" ]; then exit; fi

packages=systemd,dbus,kmod,procps,iproute2,curl,openssl,python3,busybox-static
packages=$packages,slurmctld,slurmd
packages=$packages,containerd,containernetworking-plugins,iptables,docker-registry,skopeo

mmdebstrap --variant=essential --include="$packages" --dpkgopt=force-unsafe-io \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --customize-hook='copy-in package/lib/modules /usr/lib' \
    --customize-hook='chroot "$1" depmod "$(ls package/lib/modules)"' \
    --customize-hook='echo guest > "$1/etc/hostname"; echo 127.0.0.1 localhost guest > "$1/etc/hosts"' \
    --customize-hook=': > "$1/etc/resolv.conf"' \
    --customize-hook='mkfs.ext4 -q -F -O ^has_journal -E lazy_itable_init=0 -d "$1" root.new 6G' \
    --skip=chroot/mount bookworm /dev/null
mv root.new root.img
