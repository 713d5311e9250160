# shellcheck shell=bash
# Debian's engine programs and a Debian 13 base image, fetched through a private apt state. Nothing is installed on the machine.

SUITE=trixie
KEYRING=/usr/share/keyrings/debian-archive-keyring.gpg

# The address of Debian's archive in the machine's own apt settings.
debian_mirror() {
  # shellcheck disable=SC2016 # apt expands these
  apt-get indextargets --no-release-info --format '$(RELEASE) $(COMPONENT) $(REPO_URI)' |
    awk -v suite="$(own_suite)" '$1 == suite && $2 == "main" && !seen++ { print $3 }'
}

own_suite() { sed -n 's/^VERSION_CODENAME=//p' /etc/os-release; }

private_apt() {
  local state=$DEV_HOME/apt
  logged apt apt-get -o "Dir::Etc::SourceList=$state/sources.list" -o "Dir::Etc::SourceParts=$state/none" \
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o APT::Sandbox::User=root \
    -o Acquire::Retries=3 -o APT::Update::Error-Mode=any "$@"
}

provide_programs() {
  [ -d "$PROGRAMS" ] && return
  say "fetching a Docker engine from Debian's packages"
  local state=$DEV_HOME/apt own suite deb
  own=$(own_suite)
  rm -rf "$state"
  mkdir -p "$state"/{none,lists/partial,cache,debs,root}
  for suite in "$ENGINE_SUITE" "$SUITE" "$own"; do
    echo "deb [signed-by=$KEYRING] $(debian_mirror) $suite main"
  done | sort -u >"$state/sources.list"
  private_apt update
  # Later releases of runc need glibc 2.38, so that one comes from the machine's own release.
  (cd "$state/debs" && private_apt download \
    {docker.io,docker-cli,docker-buildx,docker-compose,containerd}/"$ENGINE_SUITE" tini/"$SUITE" \
    {runc,mmdebstrap}/"$own")
  for deb in "$state"/debs/*.deb; do dpkg -x "$deb" "$state/root"; done
  ln -sf tini-static "$state/root/usr/bin/docker-init"
  mv "$state/root" "$PROGRAMS"
  rm -rf "$state"
}

provide_base() {
  docker image inspect "$1" >/dev/null 2>&1 && return
  local tarball=$DEV_HOME/base-$SUITE.tar
  if [ ! -f "$tarball" ]; then
    say "bootstrapping a Debian 13 base image (about a minute)"
    # The options for apt and dpkg are those of Debian's own images, and make each install quicker.
    logged base "$PROGRAMS/usr/bin/mmdebstrap" --variant=minbase --include=ca-certificates \
      --aptopt='Acquire::Languages "none"' --dpkgopt=force-unsafe-io \
      --keyring="$KEYRING" "$SUITE" "$DEV_HOME/base.tar" "deb $(debian_mirror) $SUITE main"
    mv "$DEV_HOME/base.tar" "$tarball"
  fi
  logged base docker import --change 'CMD ["bash"]' \
    --change 'ENV PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin' "$tarball" "$1"
}
