#!/bin/busybox sh
# The first process of a guest that has its own disk. It mounts the shared folders and starts systemd.
/bin/busybox --install -s /bin

modprobe -a virtio_pci virtio_blk virtio_rng 9pnet_virtio 9p crc32c_generic ext4
mkdir -p /dev /sys /disk
mount -t devtmpfs none /dev
mount -t sysfs none /sys
mount -t ext4 -o noatime /dev/vda /disk
for file in /sys/bus/virtio/devices/*/mount_tag; do
    tag=$(cat "$file")
    mkdir -p "/disk/mnt/$tag"
    mount -t 9p -o trans=virtio,version=9p2000.L,msize=524288,cache=mmap "$tag" "/disk/mnt/$tag"
done
exec switch_root /disk /lib/systemd/systemd
