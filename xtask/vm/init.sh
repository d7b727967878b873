#!/bin/busybox sh
# The guest's first process. SUITE and FILTER come from the kernel's command line.
/bin/busybox --install -s /bin

modprobe -a virtio_pci 9pnet_virtio 9p veth crc32c_generic nf_tables nft_numgen
mount -t 9p -o trans=virtio,version=9p2000.L,msize=524288,cache=loose,ro host /host
mount -t proc none /host/proc
mount -t sysfs none /host/sys
mount -t cgroup2 none /host/sys/fs/cgroup
mount -t devtmpfs none /host/dev
mount -t tmpfs none /host/run
mkdir /host/run/tmp
ip link set lo up

# CI makes a skipped test fail. Emulation cannot carry the takeover test's load.
export CI=1 TMPDIR=/run/tmp PATH=/usr/sbin:/usr/bin:/sbin:/bin
exec switch_root /host /bin/sh -c '
    echo "vmtest: Linux $(uname -r)"
    ulimit -Hn 65536
    "$SUITE" --test-threads 1 --skip under_load "$FILTER" && echo "vmtest: passed"
    echo o > /proc/sysrq-trigger
    # Init may not exit, and by now no program can be read from the host.
    while :; do :; done
'
