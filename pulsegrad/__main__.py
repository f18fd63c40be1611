"""``python -m pulsegrad``, which is how torchrun starts ``pug run``."""

from pulsegrad.cli import main

if __name__ == "__main__":
    main()
