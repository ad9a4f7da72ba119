"""`python -m principals`."""

from principals.cli import main

if __name__ == "__main__":
    main()
