"""`python -m nspeed` is the `nspeed` command."""

from nspeed.cli.main import main

if __name__ == "__main__":
    main(prog_name="nspeed")
