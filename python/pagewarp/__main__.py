"""`python -m pagewarp` is the `pagewarp` command."""

import sys

from pagewarp._cli import main

if __name__ == "__main__":
    sys.exit(main())
