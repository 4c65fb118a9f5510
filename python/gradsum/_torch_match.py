"""gradsum links LibTorch, whose binary interface changes with every release."""

import re
import sys
from importlib import metadata
from pathlib import Path

_BAD_USAGE = 2


def require_matching_torch() -> Path:
    """Returns torch's folder without importing it, or exits with what to install."""
    from gradsum._built_with import TORCH_RELEASE

    try:
        torch = metadata.distribution("torch")
    except metadata.PackageNotFoundError:
        found = "no torch"
    else:
        # A suffix such as +cpu or a0 may differ.
        if re.match(rf"{re.escape(TORCH_RELEASE)}(?!\d)", torch.version):
            return Path(str(torch.locate_file("torch")))
        found = f"torch {torch.version}"
    print(
        f"gradsum: error: this gradsum was built against torch {TORCH_RELEASE}, but "
        f"{sys.executable} has {found}. Either `pip install torch=={TORCH_RELEASE}`, or build "
        "gradsum against your own torch with `pip install --no-build-isolation`",
        file=sys.stderr,
    )
    sys.exit(_BAD_USAGE)
