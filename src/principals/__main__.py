"""`python -m principals`."""

from principals.cli import run

if __name__ == "__main__":
    run()
