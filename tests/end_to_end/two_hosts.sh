#!/usr/bin/env bash
# Runs horovodrun (the first argument) on two hosts of two slots, made from network namespaces.
set -euo pipefail
[ -n "${IN_NAMESPACE:-}" ] || IN_NAMESPACE=1 exec unshare --map-root-user --net "$0" "$@"

unshare --net sleep 600 &
second=$!
tools=$(mktemp -d)
trap 'kill $second; rm -r "$tools"' EXIT
while [ "$(readlink /proc/$second/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.01; done

ip link add wire type veth peer name wire netns $second
for host in "$$ 1" "$second 2"; do
  read -r process number <<<"$host"
  nsenter --target "$process" --net sh -c \
    "ip link set lo up; ip address add 10.77.0.$number/24 dev wire; ip link set wire up"
done

# Horovod reaches the second host with ssh, whose last argument is the command.
printf '#!/usr/bin/env bash\nexec nsenter --target %s --net bash -c "${@: -1}"\n' $second >"$tools/ssh"
chmod +x "$tools/ssh"

PATH=$tools:$PATH "$1" --hosts 10.77.0.1:2,10.77.0.2:2 --network-interfaces wire --disable-cache "${@:2}"
