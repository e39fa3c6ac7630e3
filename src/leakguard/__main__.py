import sys

from leakguard._frontends.cli import main

if __name__ == "__main__":
    sys.exit(main())
