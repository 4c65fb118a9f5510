def main(arguments: list[str], command: list[str], /) -> int:
    """Run a gradsum command line. `command` starts another copy of this program."""
