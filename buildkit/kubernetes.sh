#!/bin/sh
# usage: buildkit/kubernetes.sh [NAMESPACE]
# The builders imgtool-amd64 and imgtool-arm64, each a pod on a node of that CPU in the current kubectl context.
# Nodes need 300 GB of disk. A pod's cache goes when it does, so use --cache-from and --cache-to with these.
set -eu
for cpu in amd64 arm64; do
  # nvcc takes up to 5 GB for each thread, and imgtool sizes compiles by the memory limit.
  docker buildx create --name "imgtool-$cpu" --driver kubernetes --config "$(dirname "$0")/buildkitd.toml" \
    --platform "linux/$cpu" \
    --driver-opt "namespace=${1:-buildkit},nodeselector=kubernetes.io/arch=$cpu" \
    --driver-opt requests.cpu=16,requests.memory=96Gi,limits.memory=96Gi
done
