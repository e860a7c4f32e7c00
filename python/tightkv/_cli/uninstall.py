"""Take the plugin and its settings out of a folder again. A store is left as it is."""

import argparse

from tightkv._cli._terminal import inert
from tightkv._cli.install import add_folder, folder_in
from tightkv._installing import files


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_folder(parser)


def run(arguments: argparse.Namespace) -> None:
    folder = folder_in(arguments)
    lines = [f"Removed {file}" for file in files.uninstall(folder)]
    print(inert("\n".join(lines) or f"tightkv is not installed in {folder}"))
