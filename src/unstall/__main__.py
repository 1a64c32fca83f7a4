import sys

from unstall._cli import main

if __name__ == "__main__":
    sys.exit(main())
