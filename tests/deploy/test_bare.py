"""The README's two commands, in a system that debootstrap has just made."""

import os
import shutil
from pathlib import Path

import pytest

from installed import BUILD_SECONDS, copy_source
from programs import CHECKOUT, run

# The mounts end with the namespace. The shared cache spares a second run most of the build.
ENTER = """
root=$1 cache=$2
shift 2
mount --bind "$root" "$root"
mount -t proc proc "$root/proc"
mount --rbind /dev "$root/dev"
mount --rbind /sys "$root/sys"
mount --bind "$cache" "$root/root/.cache/ccache"
exec chroot "$root" env --ignore-environment --chdir=/src/gradsum "$@"
"""
# For a host that reaches its packages through a proxy or a mirror.
HOSTS_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/pip.conf")
KEYRINGS = Path(os.environ.get("GRADSUM_KEYRINGS", "/usr/share/keyrings"))
HOSTS_CERTIFICATES = Path("/usr/local/share/ca-certificates")


@pytest.fixture
def root():
    """In the checkout, since /tmp may be small, or mounted without devices."""
    folder = CHECKOUT / f"build-bare-{os.getpid()}"
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


# Debian 12's debootstrap knows Ubuntu's releases only by their common script.
@pytest.mark.parametrize(
    ("system", "release", "script", "components"),
    [("debian", "bookworm", "sid", "main"), ("ubuntu", "noble", "gutsy", "main,universe")],
    ids=["debian", "ubuntu"],
)
def test_the_demo_and_the_tests_pass(root, tmp_path, system, release, script, components):
    keyring = KEYRINGS / f"{system}-archive-keyring.gpg"
    if not keyring.exists():
        pytest.skip(f"there is no {keyring}; set GRADSUM_KEYRINGS to a folder that has that file")
    flags = ["--variant=minbase", f"--components={components}", f"--keyring={keyring}"]
    run("debootstrap", *flags, release, root, "", script, timeout=BUILD_SECONDS)
    for file in filter(os.path.exists, HOSTS_FILES):
        shutil.copy(file, root / "etc")
    if HOSTS_CERTIFICATES.is_dir():
        shutil.copytree(HOSTS_CERTIFICATES, root / HOSTS_CERTIFICATES.relative_to("/"))
    shutil.move(copy_source(tmp_path), root / "src/gradsum")
    (root / "root/.cache/ccache").mkdir(parents=True)
    cache = run("ccache", "--get-config", "cache_dir").strip()

    enter = ["unshare", "--mount", "sh", "-ec", ENTER, "sh", root, cache]
    enter += ["HOME=/root", "PATH=/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"]
    demo = run(*enter, "scripts/demo", timeout=BUILD_SECONDS)
    assert float(demo.rpartition("Test accuracy: ")[2].split()[0]) > 0.85
    assert "100% tests passed" in run(*enter, "scripts/test", timeout=BUILD_SECONDS)
