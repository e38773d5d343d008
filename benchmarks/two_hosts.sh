#!/bin/bash
# Trains on two hosts made of network namespaces, joined by a veth pair. Needs root, and MPICH's mpiexec.
#
#     benchmarks/two_hosts.sh JOB [key=value ...]
set -euo pipefail

if [ "$1" = --on ]; then  # in the place of ssh
    shift
    while [[ $1 == -* ]]; do shift; done
    exec ip netns exec "cnnctl-$1" unshare --uts --ipc bash -c "hostname $1; ${*:2}"
fi

A=192.0.2.1 B=192.0.2.2  # from the range kept for documentation
shell=$(mktemp)
trap 'ip netns del cnnctl-$A; ip netns del cnnctl-$B; rm "$shell"' EXIT
printf '#!/bin/sh\nexec %q --on "$@"\n' "$(realpath "$0")" >"$shell"
chmod +x "$shell"
ip netns add cnnctl-$A
ip netns add cnnctl-$B
ip link add wire netns cnnctl-$A type veth peer name wire netns cnnctl-$B
for host in $A $B; do
    ip -n cnnctl-$host address add $host/24 dev wire
    ip -n cnnctl-$host link set wire up
    ip -n cnnctl-$host link set lo up
done

# UCX would otherwise find that the hosts share memory.
UCX_TLS=tcp,self UCX_NET_DEVICES=wire ip netns exec cnnctl-$A \
    mpiexec -launcher ssh -launcher-exec "$shell" -iface wire -hosts $A,$B -n 2 python -m cnnctl train "$@"
echo "Bytes that the second host sent: $(ip netns exec cnnctl-$B cat /sys/class/net/wire/statistics/tx_bytes)"
