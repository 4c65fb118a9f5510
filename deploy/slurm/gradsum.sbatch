#!/usr/bin/env bash
# Usage: sbatch [SLURM_FLAG...] gradsum.sbatch JOB OUT [SERVER_FLAG... key=value...]
#
# Runs the coordinator on the first node, and a shard and a worker on each. Every node must see JOB,
# OUT and the commands `server` and `worker` at the same paths. In a job array, %a in any argument
# stands for the task's index.
#   GRADSUM_INTERFACE     The network to use, such as ib0. Default: that of the first node's name
#   GRADSUM_SHARDS        Shards in all. Default: one a node
#   GRADSUM_WORKER_FLAGS  Split at spaces, as in "--loaders 4"
#   GRADSUM_SHARD_FLAGS   The same, for the shards that join the coordinator

# shellcheck disable=SC2329 # `step` calls some functions on other nodes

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
id=$SLURM_JOB_ID
if [[ ${SLURM_ARRAY_TASK_ID-} ]]; then
  # One task's own id also names the whole array.
  id=${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID
  set -- "${@//%a/$SLURM_ARRAY_TASK_ID}"
fi
job=$1 out=$2
shift 2
nodes=$SLURM_JOB_NUM_NODES
shards=${GRADSUM_SHARDS:-$nodes}
read -ra worker_flags <<<"${GRADSUM_WORKER_FLAGS-}"
read -ra shard_flags <<<"${GRADSUM_SHARD_FLAGS-}"

host=$SLURMD_NODENAME
if [[ ${GRADSUM_INTERFACE-} ]]; then
  # Shards are reached where the coordinator sees them, so they end up on the same network.
  host=$(ip -oneline -4 address show dev "$GRADSUM_INTERFACE" | awk -F '[ /]+' '{print $4; exit}') || true
  [[ $host ]] || { say "GRADSUM_INTERFACE: $SLURMD_NODENAME has no IPv4 address on $GRADSUM_INTERFACE" && exit 2; }
fi

# keep_running COMMAND...: starts it again after a failure that a retry may mend. Returns 3 if Slurm
# has stopped it.
keep_running() {
  local retries=3 stopping='' code
  # Slurm signals the command too, and would kill it as soon as this shell had gone.
  trap stopping=yes TERM
  while true; do
    "$@"
    code=$?
    if [[ $stopping ]]; then return 3; fi
    if ((code == 0 || code == 2 || retries-- == 0)); then return "$code"; fi
    sleep 1
    if [[ $stopping ]]; then return 3; fi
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

# step NAME "SRUN_FLAG..." FUNCTION ARG...
step() {
  local flags
  read -ra flags <<<"$2 --overlap --overcommit --whole --cpu-bind=none --distribution=cyclic"
  srun --job-name="$1" "${flags[@]}" --wait=0 --input=none \
    bash -c "$(declare -f keep_running "$3"); \"\$@\"" "$1" "${@:3}"
}

# Prints "NODELIST GPUS" for each group of nodes that were granted the same.
granted_gpus() {
  scontrol --details show job "$id" | awk '$1 ~ /^Nodes=/ && $2 ~ /^CPU_IDs=/ {
    gpus = 0
    for (rest = $0; match(rest, /[=,]gpu:([^:(,]+:)?[0-9]+/); rest = substr(rest, RSTART + RLENGTH))
      gpus += parts[split(substr(rest, RSTART, RLENGTH), parts, ":")]
    print substr($1, 7), gpus
  }'
}

# A step each, since one step for all can leave granted GPUs out. Fails only if all of them have.
run_workers() {
  local group gpus node pid pids=() code=0 any_finished=''
  while read -r group gpus; do
    if ((gpus)); then gpus=--gpus=$gpus; else gpus=--gres=none; fi
    for node in $(scontrol show hostnames "$group"); do
      step worker "--nodelist=$node --nodes=1 --ntasks=1 $gpus" run_worker "$@" &
      pids+=($!)
    done
  done < <(granted_gpus)
  for pid in "${pids[@]}"; do
    if wait "$pid"; then any_finished=yes; else code=$?; fi
  done
  [[ $any_finished ]] || return $((code ? code : 1))
}

run_shards() {
  local tasks=$((shards > nodes ? shards : nodes))
  step shards "--nodes=$nodes --ntasks=$tasks --gres=none --kill-on-bad-exit=1" \
    run_shard "$shards" "$@"
}

last_checkpoint() {
  local folders=("$out"/checkpoints/step-*[0-9])
  echo "${folders[-1]}"
}

is_preempted() { [[ $(scontrol show job "$id") =~ [[:space:]]PreemptTime=[0-9] ]]; }

is_running() { kill -0 "$1" 2>/dev/null; }

stop_coordinator() { kill -TERM "$coordinator" 2>/dev/null || true; }

# The token stays for `gradsum status`. Its date tells this start's address from an older one.
token=$out/token
mkdir -p -- "$out"
[[ -s $token ]] || (umask 077 && od -An -N32 -tx1 /dev/urandom | tr -d ' \n' >"$token")
touch -- "$token"
started_from=$(last_checkpoint)

server "$job" --out "$out" --listen 0.0.0.0:0 --token-file "$token" --shards "$shards" "$@" &
coordinator=$!
stopped_by=''
trap 'stopped_by=time; stop_coordinator' USR1
trap 'stopped_by=slurm; stop_coordinator' TERM

while is_running "$coordinator" && [[ $token -nt $out/address ]]; do sleep 0.2 || true; done
steps=() lost=''
if is_running "$coordinator"; then
  address=$host:$(sed 's/.*://' -- "$out/address")
  say "watch it with: gradsum status --server $address --token-file ${token@Q}"
  # srun would take the job's way of asking for tasks and GPUs for the step's.
  unset "${!SLURM_GPU@}" "${!SLURM_NTASKS@}" "${!SLURM_TRES_@}" SLURM_NPROCS SLURM_CPUS_PER_GPU
  run_workers --server "$address" --token-file "$token" "${worker_flags[@]}" &
  steps+=($!)
  if ((shards > 1)); then
    run_shards --join "$address" --token-file "$token" "${shard_flags[@]}" &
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
  for pid in "${steps[@]}"; do
    while is_running "$pid" && ((SECONDS < deadline)); do sleep 0.2; done
  done
elif ((code == 3)) && [[ $stopped_by != slurm ]] && is_preempted; then
  # A job that exits in its grace time may count as failed, and not be requeued.
  say "the job is preempted and has saved its steps; waiting for Slurm to end it"
  while [[ $stopped_by != slurm ]]; do sleep 1 || true; done
elif ((code == 3)) && [[ $stopped_by == time ]]; then
  if [[ $(last_checkpoint) != "$started_from" ]]; then
    say "the time is nearly up; requeueing"
    scontrol requeue "$id"
  else
    say "the time is nearly up and no step was saved, so not requeueing; ask for more --time"
  fi
elif ((code == 3)) && [[ $lost == 3 && ! $stopped_by ]]; then
  say "Slurm has stopped the workers or shards"
elif ((code == 3)) && [[ $lost && ! $stopped_by ]]; then
  say "the workers or a shard kept failing; see above"
  code=$((lost == 2 ? 2 : 1))
fi
exit "$code"
