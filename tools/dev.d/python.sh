# shellcheck shell=bash
# The Python environment: one venv per checkout, made from the hashed requirements.

provide_uv() {
  # One from these venvs may be about to be replaced.
  UV=$(command -v uv) && [[ $UV != "$DEV_HOME"/venvs/* ]] && return
  UV=$DEV_HOME/uv/bin/uv
  [ -x "$UV" ] && return
  say "installing uv"
  logged uv python3 -m venv --clear "$DEV_HOME/uv"
  awk '/^[a-z]/ { wanted = /^uv==/ } wanted' "$CHECKOUT/requirements/dev.txt" >"$DEV_HOME/uv/requirements.txt"
  logged uv "$DEV_HOME/uv/bin/pip" install --require-hashes -r "$DEV_HOME/uv/requirements.txt"
}

provide_python() {
  local venv wanted
  venv=$DEV_HOME/venvs/$(printf %s "$CHECKOUT" | digest)
  wanted=$(cat "$CHECKOUT/pyproject.toml" "$CHECKOUT/requirements/dev.txt" | digest)
  if [ ! -x "$venv/bin/python" ] || [ "$(cat "$venv/.installed" 2>/dev/null)" != "$wanted" ]; then
    provide_uv
    say "installing the project's environment"
    rm -rf "$venv"
    logged python "$UV" venv --no-project --python '>=3.11' "$venv"
    logged python "$UV" pip install --python "$venv" --compile-bytecode --require-hashes -r "$CHECKOUT/requirements/dev.txt"
    logged python "$UV" pip install --python "$venv" --no-deps --no-build-isolation --editable "$CHECKOUT"
    echo "$wanted" >"$venv/.installed"
  fi
  # Where Python may not write bytecode, each command would compile the checkout again.
  if [ -n "${PYTHONDONTWRITEBYTECODE:-}" ]; then
    "$venv/bin/python" -m compileall -qq "$CHECKOUT/tools/imgtool" "$CHECKOUT/docker/imgprobe" || true
  fi
  export VIRTUAL_ENV=$venv PATH=$venv/bin:$PATH
}
