#!/usr/bin/env bash
# Usage: outside_project_test.sh CMAKE BUILD_DIR EXAMPLE_DIR
#
# Installs the build, builds a copy of the example against it, and trains with the installed server.
set -euo pipefail
cmake=$1 build=$2 example=$3

scratch=$(mktemp -d)
server=
trap '[[ -z $server ]] || kill "$server" 2>/dev/null || true; rm -rf "$scratch"' EXIT
cd "$scratch"

fail() {
  echo "FAILED: $*" >&2
  exit 1
}

# within SECONDS COMMAND...
within() {
  timeout --kill-after=5 "$@" || fail "exit code $? (124 is the deadline of $1 s) from ${*:2}"
}

# The package must not depend on where it was installed.
within 120 "$cmake" --install "$build" --prefix "$scratch/first" >/dev/null
mv first prefix
within 60 prefix/bin/gradsum --version
within 60 prefix/bin/worker --version
for program in gradsum server worker; do
  search_path=$(readelf --dynamic "prefix/bin/$program" | grep -E 'R(UN)?PATH')
  [[ $search_path == *\$ORIGIN/* && $search_path != *"$build"/* ]] ||
    fail "the installed $program would not load the installed GPU backend: $search_path"
done

cp -r "$example" project
within 120 "$cmake" -S project -B project/build -DCMAKE_PREFIX_PATH="$scratch/prefix"
within 400 "$cmake" --build project/build

timeout --kill-after=5 240 \
  prefix/bin/server project/job.yaml --out run --listen 127.0.0.1:0 epochs=5 &
server=$!
deadline=$((SECONDS + 60))
until [[ -s run/address ]]; do
  kill -0 "$server" 2>/dev/null || fail "the server ended before it listened"
  ((SECONDS < deadline)) || fail "the server did not listen within 60 s"
  sleep 0.1
done
within 180 project/build/spirals_worker --server "$(<run/address)" --cpus 2 --threads 1
wait "$server" || fail "exit code $? from the server"
server=

[[ -s run/model.safetensors ]] || fail "the run left no model"
last=$(tail -n 1 run/metrics.jsonl)
grep -qE '"metric/accuracy": ?(0\.9|1)' <<<"$last" || fail "accuracy is under 0.9 in $last"
