"""`python -m emberfs`."""

from emberfs.cli.main import main

if __name__ == "__main__":
    main()
