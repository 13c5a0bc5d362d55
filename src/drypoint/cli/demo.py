"""`drypoint demo`."""

import argparse

from drypoint import _demo


def main(options: argparse.Namespace) -> None:
    _demo.main()
