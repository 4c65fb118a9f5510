# shellcheck shell=bash
# Background processes that never outlive the script. Sourcing this sets its traps.

declare -A children=() # process id -> name

# start NAME COMMAND...
start() {
  local name=$1
  shift
  echo "\$ ${*@Q} &" | sed -E "s#'([[:alnum:]_./:=-]+)'#\1#g"
  "$@" &
  children[$!]=$name
}

is_running() { kill -0 "$1" 2>/dev/null; }

# Forgets the children that have finished, and exits with the code of one that has failed.
check_children() {
  local pid name code
  for pid in "${!children[@]}"; do
    is_running "$pid" && continue
    name=${children[$pid]}
    unset "children[$pid]"
    code=0
    wait "$pid" || code=$?
    if ((code != 0)); then
      say "$name exited with code $code"
      exit "$code"
    fi
  done
}

# await SECONDS WHAT CONDITION...
await() {
  local seconds=$1 what=$2 deadline=$((SECONDS + $1))
  shift 2
  until "$@"; do
    ((SECONDS < deadline)) || die "waited $seconds s for $what"
    sleep 0.2
    check_children
  done
}

at_most_running() { ((${#children[@]} <= $1)); }

stop_children() {
  trap '' HUP INT TERM
  local pid deadline=$((SECONDS + 10))
  for pid in "${!children[@]}"; do
    kill "$pid" 2>/dev/null || true
  done
  for pid in "${!children[@]}"; do
    while is_running "$pid" && ((SECONDS < deadline)); do sleep 0.1; done
    if is_running "$pid"; then kill -KILL "$pid" || true; fi
  done
}

trap stop_children EXIT
trap 'exit 129' HUP
trap 'exit 130' INT
trap 'exit 143' TERM
