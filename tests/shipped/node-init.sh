# PID 1 of the node, in new namespaces. It starts in the node's folder, which node.py has laid out.
# Unmounting an overlay flushes its whole disk, unless the overlay is volatile or lies in memory.
mount -t overlay overlay -o "volatile,lowerdir=$LOWER,upperdir=upper,workdir=scratch" root
cd root
mkdir -p opt/kubernetes old
mount --bind -o ro "$PROGRAMS" opt/kubernetes
mount --bind ../dev dev # A plain folder: the machine's own /dev stays out of reach.
mount --bind ../var-lib var/lib
mount --mkdir -t tmpfs tmpfs var/lib/containerd
mount --bind ../var-log var/log
mount -t devpts -o newinstance,ptmxmode=0666 devpts dev/pts
mount -t tmpfs tmpfs dev/shm
mount -t tmpfs tmpfs run

mount -t proc proc proc
mount --bind proc/sys proc/sys
mount --bind proc/sys/net proc/sys/net
mount -o remount,bind,ro proc/sys
# The kubelet insists on setting these, which are the whole machine's. It gets copies.
for name in vm/{overcommit_memory,panic_on_oom} kernel/{panic,panic_on_oops,keys/root_max{keys,bytes}}; do
  cat "proc/sys/$name" >"run/${name##*/}"
  mount --bind "run/${name##*/}" "proc/sys/$name"
done

mount -t sysfs -o ro sysfs sys
mount -t tmpfs tmpfs sys/fs/cgroup
for controller in $CONTROLLERS; do
  mkdir "sys/fs/cgroup/${controller#name=}"
  mount -t cgroup -o "${controller/#name=/none,name=}" cgroup "sys/fs/cgroup/${controller#name=}"
done

pivot_root . old
cd /
hash -r
umount --lazy /old
mount --make-rshared /

hostname "$NAME"
echo 1 >/proc/sys/net/ipv4/ip_forward
if [[ $ADDRESS == *:* ]]; then
  echo 1 >/proc/sys/net/ipv6/conf/all/forwarding
  echo 0 >/proc/sys/net/ipv6/conf/default/accept_dad
fi
ip link add eth0 type veth peer name nowhere
for link in lo nowhere eth0; do ip link set "$link" up; done
ip address add "$ADDRESS" dev eth0
# It leads nowhere, but without a route the API server could not call a Service.
ip route add default via "$GATEWAY"

touch /var/log/booted
while :; do sleep 3600 & wait; done # Reaps the orphans.
