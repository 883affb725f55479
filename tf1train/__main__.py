import sys

try:
    from tf1train.cli.main import run
except ImportError as error:  # Another Python than the one that tf1train was built for has found a checkout.
    print(f"error: tf1train is not set up for {sys.executable}: {error}", file=sys.stderr)
    print("  Run `make`, then use .venv/bin/python. Or install it as docs/install.md says.", file=sys.stderr)
    sys.exit(9)

run()
