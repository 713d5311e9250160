#!/bin/sh
# usage: buildkit/local.sh [NAME]
# A builder in a container on this machine, for a Docker daemon whose own settings cannot be changed.
set -eu
docker buildx create --name "${1:-imgtool}" --driver docker-container --config "$(dirname "$0")/buildkitd.toml"
