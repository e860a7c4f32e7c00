"""Add the plugin to Ollama or to a downloaded llama.cpp, however that is started."""

import argparse
from pathlib import Path

from tightkv._cli._arguments import add_host_options, host_options
from tightkv._cli._terminal import inert
from tightkv._installing import files, ollama


def add_folder(parser: argparse.ArgumentParser) -> None:
    help = "where llama.cpp's libraries are (default: Ollama's)"
    parser.add_argument("folder", nargs="?", metavar="FOLDER", help=help)


def folder_in(arguments: argparse.Namespace) -> Path:
    if arguments.folder == "":
        raise ValueError("the folder's name is empty; give one, or leave it out for Ollama's")
    return Path(arguments.folder) if arguments.folder else ollama.libraries()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A setting that is not given stays as it is in the folder's tightkv.conf."
    add_folder(parser)
    add_host_options(parser)


def run(arguments: argparse.Namespace) -> None:
    folder = folder_in(arguments)
    for file in files.install(folder, host_options(arguments)):
        print(inert(f"Wrote {file}"))
    if ollama.is_ollamas(folder):
        print("The next model that Ollama loads is served. Install again after each upgrade.")
    else:
        print("This folder's programs are served from their next start.")
