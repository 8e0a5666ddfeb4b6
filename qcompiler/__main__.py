"""The `qcompiler` command, and `python -m qcompiler`, which `torchrun -m` needs too."""

import sys


def main() -> None:
    """Ctrl-C is caught from before the first import, which is why the package itself imports nothing."""
    try:
        from qcompiler import interrupts

        with interrupts.watched():
            from qcompiler.cli import main

            main()
    except KeyboardInterrupt:
        print("error: interrupted. The inputs are as they were, and no output is half written.", file=sys.stderr)
    sys.exit(130)


if __name__ == "__main__":
    main()
