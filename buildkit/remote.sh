#!/bin/sh
# usage: buildkit/remote.sh NAME ADDRESS [CERTIFICATES]
# A builder for a buildkitd elsewhere, such as that of remote.compose.yaml at tcp://HOST:1234.
# CERTIFICATES is a folder that contains ca.pem, cert.pem and key.pem.
set -eu
name=$1 address=$2 folder=${3:-}
set --
if [ -n "$folder" ]; then
  folder=$(cd "$folder" && pwd)
  set -- --driver-opt "cacert=$folder/ca.pem" --driver-opt "cert=$folder/cert.pem" --driver-opt "key=$folder/key.pem"
fi
docker buildx create --name "$name" --driver remote "$@" "$address"
