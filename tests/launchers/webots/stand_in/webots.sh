#!/bin/bash
# Like Webots' start script, this never execs: the simulator is its child, and outlives a SIGKILL to it.

home=$(dirname "$(readlink -f "$0")")
release=$(head -c 6 "$home/resources/version.txt")
export WEBOTS_TMPDIR=${WEBOTS_TMPDIR:-${TMPDIR:-/tmp}}
export TMPDIR=$WEBOTS_TMPDIR LD_LIBRARY_PATH=$home/lib/webots:$LD_LIBRARY_PATH

folder=
if [[ $release == R2020a ]]; then
  folder=$TMPDIR/webots-$$
  mkdir "$folder"
elif [[ $release < R2022b ]]; then
  folder=$(mktemp -d "$TMPDIR/webots-$$-XXXXXX") || exit 1
fi

WEBOTS_TMP_PATH=$folder "$home/bin/webots-bin" "$@" &
child=$!
trap 'kill -TERM $child' TERM INT
wait $child
trap - TERM INT
wait $child
status=$?
[[ -z $folder ]] || rm -rf "$folder" "$TMPDIR/webots_${child}_"*
exit $status
