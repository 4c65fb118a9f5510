"""What `gradsum init` writes. A package, so that mypy tells its task.py from bench/task.py."""
