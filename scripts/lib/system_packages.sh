# shellcheck shell=bash

build_packages=(
  ca-certificates ccache cmake g++ git mold ninja-build pkgconf python3-dev python3-venv
  libabsl-dev libgrpc++-dev libprotobuf-dev libssl-dev protobuf-compiler protobuf-compiler-grpc
  libcli11-dev libxxhash-dev libyaml-cpp-dev nlohmann-json3-dev zlib1g-dev
  libjpeg-dev libleptonica-dev libpng-dev libtiff-dev libwebp-dev
  prometheus-cpp-dev libcurl4-openssl-dev # prometheus-cpp's CMake package looks for curl
)
test_packages=(libgmock-dev libgtest-dev dataset-fashion-mnist iproute2)

distribution() (
  # shellcheck source=/dev/null
  source /etc/os-release
  echo "${ID-}-${VERSION_ID-}"
)

# install_missing_apt_packages PACKAGE...
install_missing_apt_packages() {
  local installed package missing=() as_root=()
  installed=$(dpkg-query --show --showformat='${db:Status-Status}=${Package}\n')
  for package; do
    grep -qxF "installed=$package" <<<"$installed" || missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      die "packages are missing and there is no sudo. As root, run: apt-get install ${missing[*]}"
    as_root=(sudo)
  fi
  say "installing ${missing[*]}"
  # One unreachable third-party source fails the update; the install says if that mattered.
  "${as_root[@]}" apt-get update || true
  # A machine that has just booted is often busy with unattended upgrades.
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 \
    install --yes --no-install-recommends "${missing[@]}"
}

describe_system_packages() {
  say "packages are installed for you only on Debian 12 and Ubuntu 24.04, and this is $(distribution).
Going on with what is there. If that fails, install these and run this again:
  tools      a C++20 compiler (GCC 12 or later), CMake 3.25 or later, Ninja, pkg-config, git,
             /usr/bin/python3 (3.11 or later) with venv and headers; optionally ccache, mold and
             iproute2
  libraries  gRPC 1.51 or later with its C++ plug-in, Protobuf with protoc, Abseil, CLI11, xxHash,
             OpenSSL 3, yaml-cpp, nlohmann-json, zlib, libjpeg-turbo, libpng, Leptonica, libtiff,
             libwebp, prometheus-cpp, GoogleTest and GoogleMock, all with their headers
  data       Fashion-MNIST's four IDX files in /usr/share/datasets/fashion-mnist
Debian calls them: ${build_packages[*]} ${test_packages[*]}"
}

ensure_system_packages() {
  case $(distribution) in
    debian-12 | ubuntu-24.04)
      install_missing_apt_packages "${build_packages[@]}" "${test_packages[@]}"
      ;;
    *) [[ -x build/bin/gradsum ]] || describe_system_packages ;;
  esac
}
