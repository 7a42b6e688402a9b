"""``python -m float8comm``."""

from float8comm.cli import main

if __name__ == "__main__":
    main()
