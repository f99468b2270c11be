"""Run the command line as `python -m dimly`."""

from dimly.cli.main import main

if __name__ == "__main__":
    main()
