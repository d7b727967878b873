#!/bin/sh
# Makes vmlinuz and initrd in the current folder. Usage: prepare.sh KERNEL_PACKAGE INIT_SCRIPT
set -eu

if [ ! -e vmlinuz ]; then
    apt-get download "$1"
    dpkg-deb --extract "$1"_*.deb package
    cp package/boot/vmlinuz-* vmlinuz
fi

rm -rf initrd.d
mkdir -p initrd.d/bin initrd.d/sbin initrd.d/host
cp /bin/busybox initrd.d/bin/
ln -s /bin/busybox initrd.d/sbin/modprobe
install -m 755 "$2" initrd.d/init
(
    cd package
    find lib/modules -type f | grep -E '9p|virtio|netfs|fscache|veth|/netfilter/nf|crc32c|ext4|jbd2|mbcache|crc16|modules\.' |
        xargs cp --parents -t ../initrd.d
)
busybox depmod -b initrd.d "$(ls package/lib/modules)"
(cd initrd.d && find . | busybox cpio -o -H newc) > initrd
