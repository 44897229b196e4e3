"""The part of `regroup checkpoint export` that needs to know PyTorch's objects."""

import argparse
import sys

from regroup import UsageError
from regroup.torch.checkpoint import export_dcp, export_safetensors


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--format", choices=("safetensors", "dcp"), default="safetensors")
    parser.add_argument("--only", default="")
    parser.add_argument("folder")
    parser.add_argument("output")
    given = parser.parse_args()
    try:
        if given.format == "dcp":
            step = export_dcp(given.folder, given.output, only=given.only or None)
        else:
            step = export_safetensors(given.folder, given.output, only=given.only or "model")
    except (UsageError, RuntimeError, OSError) as error:
        print(f"regroup error: {error}", file=sys.stderr)
        return 2 if isinstance(error, UsageError) else 1
    print(f"wrote step {step} to {given.output!r}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
