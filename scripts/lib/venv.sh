# shellcheck shell=bash

# is_installed NAME[==VERSION]. pip writes INSTALLER once a package is wholly unpacked, and
# installs its dependencies before it, so this is false after an interrupted install.
is_installed() {
  local name=${1%%==*} version='*'
  [[ $1 != *==* ]] || version=${1##*==}
  local stem=".venv/lib/python3*/site-packages/${name//-/_}-$version"
  compgen -G "$stem.dist-info/INSTALLER" >/dev/null ||
    compgen -G "$stem+*.dist-info/INSTALLER" >/dev/null # a local version, such as 2.11.0+cpu
}

# pip would take a half-unpacked package for an installed one.
forget_unfinished_packages() {
  local metadata
  for metadata in .venv/lib/python3*/site-packages/*.dist-info; do
    [[ -e $metadata/INSTALLER ]] || rm -rf "$metadata"
  done
}

ensure_venv() {
  [[ -x .venv/bin/python && -f .venv/pyvenv.cfg ]] && is_installed pip && return
  say "making .venv"
  forget_unfinished_packages
  rm -f .venv/bin/python* # venv keeps links that point nowhere
  /usr/bin/python3 -m venv .venv
}

# ensure_python_packages FILE, which has one NAME[==VERSION] a line.
ensure_python_packages() {
  local requirement missing=()
  ensure_venv
  while read -r requirement; do
    is_installed "$requirement" || missing+=("$requirement")
  done <"$1"
  ((${#missing[@]})) || return 0

  say "installing ${missing[*]} into .venv"
  forget_unfinished_packages
  .venv/bin/python -m pip install --disable-pip-version-check --requirement "$1"
}
