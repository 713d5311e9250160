# shellcheck shell=bash
# A private Docker engine that leaves the machine's network and any other engine alone.

DEV_BASE=imgtool-dev-base:13
CLIENT=$DEV_HOME/client

# Each release has its own programs, data and socket, since an engine cannot read what a later one has written.
# shellcheck disable=SC2034 # debian.sh reads ENGINE_SUITE
choose_engine() {
  RELEASE=$1
  case $RELEASE in
    stable) ENGINE_HOME=$DEV_HOME ENGINE_SUITE=$SUITE ;;
    newest) ENGINE_HOME=$DEV_HOME/newest ENGINE_SUITE=testing ;;
    *) die 2 "IMGTOOL_DEV_DOCKER is '$RELEASE'. Use stable or newest." ;;
  esac
  PROGRAMS=$ENGINE_HOME/programs
  # Sockets live under /run because their paths may be at most 104 bytes long.
  RUN_DIR=/run/imgtool-dev-$(printf %s "$ENGINE_HOME" | digest)
  SOCKET=unix://$RUN_DIR/docker.sock
}

user_engine_answers() {
  # A tools/dev inside another one sees the private engine, and must still be able to restart it.
  [[ ${DOCKER_CONFIG:-} != "$DEV_HOME"/* && ${DOCKER_HOST:-} != "$SOCKET" ]] &&
    docker buildx version >/dev/null 2>&1 && docker version >/dev/null 2>&1
}

private_engine_answers() { timeout 10 "$PROGRAMS/usr/bin/docker" -H "$SOCKET" version >/dev/null 2>&1; }

# The ids of processes that run one of our own copies of the named programs. A pid file could name a stranger.
own_processes() {
  local program
  for program in "$@"; do
    find /proc -mindepth 2 -maxdepth 2 -name exe -printf '%h %l\n' 2>/dev/null |
      while read -r process path; do
        case $path in "$PROGRAMS"/usr/*bin/"$program") echo "${process#/proc/}" ;; esac
      done || true
  done
}

end_processes() {
  local pids tries
  mapfile -t pids < <(own_processes "$1")
  [ ${#pids[@]} -gt 0 ] || return 0
  kill "${pids[@]}" 2>/dev/null || true
  for ((tries = 0; tries < $2 * 5; tries++)); do
    mapfile -t pids < <(own_processes "$1")
    [ ${#pids[@]} -gt 0 ] || return 0
    sleep 0.2
  done
  kill -KILL "${pids[@]}" 2>/dev/null || true
}

# Ends what a killed engine left running: build steps and containers, which runc knows of.
end_containers() {
  local root id
  for root in "$RUN_DIR"/exec/runtime-runc/*; do
    [ -d "$root" ] || continue
    for id in $("$PROGRAMS/usr/sbin/runc" --root "$root" list -q 2>/dev/null); do
      "$PROGRAMS/usr/sbin/runc" --root "$root" delete --force "$id" 2>/dev/null || true
    done
  done
}

unmount_leftovers() {
  [ -r /proc/mounts ] || return 0
  local point
  cut -d' ' -f2 /proc/mounts | sort -r | while read -r point; do
    point=$(printf %b "${point//\\/\\0}")
    case $point in "$1" | "$1"/* | "$RUN_DIR"/*) umount -l "$point" 2>/dev/null || true ;; esac
  done
}

stop_engine() {
  [ -d "$RUN_DIR" ] || return 0
  end_processes dockerd 30
  end_processes runc 1
  end_containers
  end_processes containerd-shim-runc-v2 1
  end_processes containerd 10
  unmount_leftovers "$ENGINE_HOME/data"
  rm -rf "$RUN_DIR"
}

stop_engines() {
  local release
  for release in stable newest; do
    choose_engine "$release"
    stop_engine
  done
}

start_engine() {
  stop_engine
  say "starting a private engine, with its data in $ENGINE_HOME"
  mkdir -p "$RUN_DIR"
  echo '{"features": {"containerd-snapshotter": true}}' >"$ENGINE_HOME/daemon.json"
  PATH=$PROGRAMS/usr/sbin:$PROGRAMS/usr/bin:$PATH setsid -f "$PROGRAMS/usr/sbin/dockerd" -H "$SOCKET" --group root \
    --config-file "$ENGINE_HOME/daemon.json" --data-root "$ENGINE_HOME/data" --exec-root "$RUN_DIR/exec" \
    --pidfile "$RUN_DIR/docker.pid" --containerd-namespace "${RUN_DIR##*/}" \
    --bridge=none --iptables=false --ip6tables=false --ip-forward=false --ip-masq=false \
    >"$ENGINE_HOME/engine.log" 2>&1 </dev/null 9>&-
  local tries
  for ((tries = 0; tries < 300; tries++)); do
    private_engine_answers && return
    sleep 0.2
    [ -n "$(own_processes dockerd)" ] || break
  done
  tail -n 15 "$ENGINE_HOME/engine.log" >&2
  die 3 "the private engine did not start. The whole log is $ENGINE_HOME/engine.log."
}

# conda-forge has a later client and buildx than Debian. Without it, Debian's serve.
fetch_client() {
  [ ! -d "$CLIENT" ] && command -v micromamba >/dev/null || return 0
  say "fetching Docker's client and buildx from conda-forge"
  mkdir "$CLIENT"
  if micromamba create --yes --no-deps --override-channels --channel conda-forge --root-prefix "$CLIENT/mamba" \
    --prefix "$CLIENT/conda" docker-cli docker-buildx >"$DEV_HOME/client.log" 2>&1 </dev/null 9>&-; then
    mv "$CLIENT/conda/bin" "$CLIENT/bin"
  else
    say "that failed, so Debian's are used. See $DEV_HOME/client.log, and remove $CLIENT to try again."
  fi
  rm -rf "$CLIENT/mamba" "$CLIENT/conda"
}

# The stable engine keeps Debian's buildx, so that the tests meet an old one too.
provide_client() {
  local docker=$PROGRAMS/usr/bin/docker plugins=$PROGRAMS/usr/libexec/docker/cli-plugins buildx
  buildx=$plugins/docker-buildx
  fetch_client
  if [ -d "$CLIENT/bin" ]; then
    docker=$CLIENT/bin/docker
    if [ "$RELEASE" = newest ]; then buildx=$CLIENT/bin/docker-buildx; fi
  fi
  mkdir -p "$ENGINE_HOME/commands" "$ENGINE_HOME/docker/cli-plugins"
  ln -sf "$docker" "$ENGINE_HOME/commands/"
  ln -sf "$buildx" "$plugins/docker-compose" "$ENGINE_HOME/docker/cli-plugins/"
  unset DOCKER_CONTEXT DOCKER_TLS_VERIFY DOCKER_CERT_PATH BUILDX_BUILDER
  export DOCKER_HOST=$SOCKET DOCKER_CONFIG=$ENGINE_HOME/docker PATH=$ENGINE_HOME/commands:$PATH
}

provide_engine() {
  if [ "$(id -u)" != 0 ] || [ ! -f "$KEYRING" ] || ! command -v apt-get >/dev/null || [ -z "$(debian_mirror)" ]; then
    [ "$RELEASE" = stable ] || die 3 "IMGTOOL_DEV_DOCKER=$RELEASE needs root on Debian 12 or 13."
    say "no Docker engine with buildx answers, and a private one needs root on Debian 12 or 13. Going on without."
    return
  fi
  mkdir -p "$ENGINE_HOME"
  provide_programs
  private_engine_answers || start_engine
  provide_client
  provide_base "$DEV_BASE"
  # The engine has no bridge, so build steps reach the package mirrors through the machine's network.
  export IMGTOOL_BASE=${IMGTOOL_BASE:-$DEV_BASE} IMGTOOL_NETWORK=${IMGTOOL_NETWORK:-host}
}
