import pytest

from tightkv._cli import main
from tiny_models import byte_tokenizer, prose, tiny_model


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tiny_model().save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture(autouse=True)
def cache_home(tmp_path, monkeypatch):
    """Stands in for the user's cache directory."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def document(tmp_path):
    path = tmp_path / "boats.txt"
    path.write_text(prose(60))
    return path


@pytest.fixture
def tightkv_command(model_folder, capsys):
    """Runs a command on the tiny model, and returns its status, output and errors."""

    def run(command, *arguments):
        capsys.readouterr()
        status = main([command, "--model", str(model_folder), *map(str, arguments)])
        return status, *capsys.readouterr()

    return run
