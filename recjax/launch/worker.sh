#!/bin/bash
# The part of `recjax launch` that runs on each worker, in the home folder; see workers.py.
# gcloud repeats a command when ssh fails, perhaps while the first is still running, so every step
# takes a lock and looks at what has been done.
set -euo pipefail

root=$HOME/.recjax
state=$root/run

# install DIGEST: builds the uploaded code in an environment of its own.
step_install() {
  local folder=$root/code/$1
  exec 7> "$root/install.lock"
  flock 7
  if [[ -e $folder/installed ]]; then return; fi

  # The image's Python is too old for JAX. It only fetches uv, which fetches another Python.
  if ! { command -v g++ && python3 -m pip --version; } > /dev/null; then
    sudo apt-get update
    # A new machine is often still applying its own updates.
    sudo DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=600 install -y \
      g++ python3-pip
  fi
  if ! "$root/tools/bin/uv" --version 2> /dev/null; then
    python3 -m pip install --upgrade --target "$root/tools" uv==0.13.15
  fi

  rm -rf "$folder"
  mkdir -p "$folder"
  tar -xzmf "recjax-$1.tar.gz" -C "$folder"
  cd "$folder"
  "$root/tools/bin/uv" venv --python "$(< python-version)" venv
  # The user's project, if there is one, is resolved together with this recjax.
  local projects=('./source[tpu]')
  if [[ -d project ]]; then projects+=(./project); fi
  "$root/tools/bin/uv" pip install --python venv --constraint constraints.txt "${projects[@]}"
  touch installed
}

# The run inherits a lock, which unlike a process id cannot outlive it.
is_running() {
  ! flock -n "$state/alive.lock" true
}

# wrap FOLDER COUNT FLAGS...: the run itself. `recjax train` gets all the flags. Unless COUNT is 0,
# `recjax doctor` comes first, and gets that many of them.
wrap() {
  local recjax=$1/venv/bin/recjax status=0
  export PYTHONUNBUFFERED=1 PYTHONPATH=$1/modules
  # The trap keeps this shell alive through SIGTERM, so that it can note the exit status.
  trap 'status=143' TERM
  if (($2)); then "$recjax" doctor "${@:3:$2}" || status=$?; fi
  if ((status == 0)); then
    rm -f "$state/checking"
    "$recjax" train "${@:3}"
    status=$?
  fi
  echo "$status" > "$state/exit"
}

# run DIGEST RUN TOKEN COUNT FLAGS...: starts `wrap` in a session of its own.
step_run() {
  local folder=$root/code/$1 run=$2 token=$3
  shift 3
  if [[ -e $state/token && $(< "$state/token") == "$token" ]]; then return; fi
  if [[ ! -e $folder/installed ]]; then
    echo "This version of the code is not installed. Run 'recjax launch install' first." >&2
    exit 1
  fi
  exec 8> "$state/alive.lock"
  if ! flock -n 8; then
    echo "Another run is in progress. End it with 'recjax launch stop'." >&2
    exit 1
  fi
  rm -f "$state/exit" "$state/stopped" "$state/checking"
  if [[ -e $state/log ]]; then mv "$state/log" "$state/log.previous"; fi
  echo "$run" > "$state/id"
  if (($1)); then touch "$state/checking"; fi
  setsid bash -c "$(declare -p state; declare -f wrap)"'; wrap "$@"' recjax "$folder" "$@" \
    < /dev/null > "$state/log" 2>&1 9>&- &
  echo $! > "$state/group"
  echo "$token" > "$state/token"
}

# end: gives the run five minutes to save and exit.
step_end() {
  if ! is_running; then return; fi
  kill -TERM -- "-$(< "$state/group")" || true
  if ! flock -w 300 "$state/alive.lock" true; then
    kill -KILL -- "-$(< "$state/group")" || true
    flock -w 60 "$state/alive.lock" true
  fi
}

# stop: ends the run, and tells a watching launcher not to start it again.
step_stop() {
  if [[ -e $state/id && $(cat "$state/exit" 2> /dev/null) != 0 ]]; then touch "$state/stopped"; fi
  step_end
}

step_status() {
  local word=lost
  if [[ ! -e $state/id ]]; then
    echo "recjax-status idle - 0"
    return
  elif is_running; then
    word=running
  elif [[ -e $state/stopped ]]; then
    word=stopped
  elif [[ -s $state/exit ]]; then
    word=$(< "$state/exit")
  fi
  if [[ -e $state/checking ]]; then echo recjax-checking; fi
  echo "recjax-status $word $(< "$state/id") $(wc -c < "$state/log" || echo 0)"
}

main() {
  if [[ $1 != 1 ]]; then
    echo recjax-other-version >&2
    exit 1
  fi
  mkdir -p "$state"
  case $2 in
    log)
      if [[ -e $state/log ]]; then tail -c "+$(($3 + 1))" "$state/log"; fi
      return
      ;;
    run | end | stop | status)
      exec 9> "$state/step.lock"
      flock 9
      ;;
  esac
  "step_$2" "${@:3}"
}

# On one line, because an upload may replace this file while bash is still reading it.
main "$@"; exit
