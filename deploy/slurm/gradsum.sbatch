#!/usr/bin/env bash
# Usage: sbatch [SLURM_FLAG...] gradsum.sbatch JOB OUT [SERVER_FLAG... key=value...]
#
# Runs the coordinator on the first node, and a shard and a worker on each. Every node must see JOB,
# OUT and the commands `server` and `worker` at the same paths.
#   GRADSUM_SHARDS        Shards in all. Default: one a node
#   GRADSUM_WORKER_FLAGS  Split at spaces, as in "--loaders 4"
#   GRADSUM_SHARD_FLAGS   The same, for the shards that join the coordinator

#SBATCH --job-name=gradsum
#SBATCH --signal=B:USR1@120
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

say() { printf 'gradsum.sbatch: %s\n' "$*" >&2; }

if (($# < 2)) || [[ $1 == -* || $2 == -* || -z ${SLURM_JOB_ID-} ]]; then
  say "usage: sbatch [SLURM_FLAG...] gradsum.sbatch JOB OUT [SERVER_FLAG... key=value...]"
  exit 2
fi
job=$1 out=$2
shift 2
nodes=$SLURM_JOB_NUM_NODES
shards=${GRADSUM_SHARDS:-$nodes}
read -ra worker_flags <<<"${GRADSUM_WORKER_FLAGS-}"
read -ra shard_flags <<<"${GRADSUM_SHARD_FLAGS-}"

# keep_running COMMAND...: starts it again after a failure that a retry may mend.
keep_running() {
  local retries=3 stopping='' code
  # Slurm signals the command too, and would kill it as soon as this shell had gone.
  trap stopping=yes TERM
  while true; do
    "$@"
    code=$?
    if ((code == 0 || code == 2 || retries-- == 0)) || [[ $stopping ]]; then return "$code"; fi
    sleep 1
  done
}

# run_shard COUNT FLAG...: task 0 stands for the coordinator's own shard.
run_shard() {
  if ((SLURM_PROCID > 0 && SLURM_PROCID < $1)); then keep_running server "${@:2}"; fi
}

run_worker() {
  # Slurm names the GPUs that it grants in CUDA_VISIBLE_DEVICES, but may not hide the others.
  if [[ ${SLURM_STEP_GPUS-} ]]; then
    keep_running worker --gpus all "$@"
  else
    CUDA_VISIBLE_DEVICES='' keep_running worker "$@"
  fi
}

# start_step NAME TASKS SRUN_FLAG FUNCTION ARG...: deals the tasks out over all nodes.
start_step() {
  env -u SLURM_NTASKS_PER_NODE srun --job-name="$1" --nodes="$nodes" --ntasks="$2" "$3" \
    --overlap --overcommit --whole --cpu-bind=none --distribution=cyclic --wait=0 \
    bash -c "$(declare -f keep_running "$4"); \"\$@\"" "$1" "${@:4}" &
}

is_running() { kill -0 "$1" 2>/dev/null; }

stop_coordinator() { kill -TERM "$coordinator" 2>/dev/null || true; }

# The token stays for `gradsum status`. Its date tells this start's files from older ones.
token=$out/token
mkdir -p -- "$out"
[[ -s $token ]] || (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$token")
touch -- "$token"
is_new() { [[ -s $1 && ! $token -nt $1 ]]; }

server "$job" --out "$out" --listen 0.0.0.0:0 --token-file "$token" --shards "$shards" "$@" &
coordinator=$!
out_of_time=''
trap 'out_of_time=yes; stop_coordinator' USR1
trap stop_coordinator TERM

until is_new "$out/address" || ! is_running "$coordinator"; do sleep 0.2; done
steps=() lost=''
if is_running "$coordinator"; then
  address=$SLURMD_NODENAME:$(sed 's/.*://' -- "$out/address")
  say "watch it with: gradsum status --server $address --token-file ${token@Q}"
  start_step workers "$nodes" --kill-on-bad-exit=0 \
    run_worker --server "$address" --token-file "$token" "${worker_flags[@]}"
  steps+=($!)
  if ((shards > 1)); then
    start_step shards $((shards > nodes ? shards : nodes)) --kill-on-bad-exit=1 \
      run_shard "$shards" --join "$address" --token-file "$token" "${shard_flags[@]}"
    steps+=($!)
  fi
fi

# Without its workers or a shard, the coordinator would wait until the time limit.
while is_running "$coordinator"; do
  sleep 0.2 || true
  for i in "${!steps[@]}"; do
    is_running "${steps[i]}" && continue
    wait "${steps[i]}" || { lost=$? && stop_coordinator; }
    unset 'steps[i]'
  done
done
code=0
wait "$coordinator" || code=$?

if ((code == 0)); then
  # Lets Slurm record the steps as completed.
  deadline=$((SECONDS + 20))
  for step in "${steps[@]}"; do
    while is_running "$step" && ((SECONDS < deadline)); do sleep 0.2; done
  done
elif ((code == 3)) && [[ $out_of_time ]]; then
  if is_new "$out/metrics.jsonl"; then
    say "the time is nearly up; requeueing"
    scontrol requeue "$SLURM_JOB_ID"
  else
    say "the time is nearly up and no step was taken, so not requeueing; ask for more --time"
  fi
elif ((code == 3)) && [[ $lost ]]; then
  say "the workers or a shard kept failing; see above"
  code=$((lost == 2 ? 2 : 1))
fi
exit "$code"
