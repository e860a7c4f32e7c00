"""Commands that start other programs, and whether the plugin's variables get through them."""

import shutil
import sys
from pathlib import Path

# These run the rest of their line with the environment that they were given.
_WRAPPERS = (
    *("caffeinate", "chrt", "env", "ionice", "nice", "nohup", "numactl", "setsid", "stdbuf"),
    *("taskset", "time", "timeout"),
)

_ELSEWHERE = {
    (
        *("docker", "docker-compose", "podman", "podman-compose", "nerdctl", "kubectl"),
        *("lxc", "incus", "distrobox", "flatpak", "ramalama"),
    ): "the model runs in a container, which has its own files and variables; "
    "use `tightkv install` or `tightkv run` inside it",
    (
        *("systemctl", "systemd-run", "service", "rc-service", "supervisorctl"),
        *("launchctl", "brew"),
    ): "a service manager starts the model, with its own variables; use `tightkv install FOLDER` "
    "on the folder of llama.cpp's libraries, or put `tightkv run --` in the service's own command",
    ("ssh", "mosh"): "the model runs on another machine; use tightkv there",
    ("sudo", "doas", "pkexec", "run0", "su"): "it drops the variables that load the plugin; "
    "put it first, before `tightkv run`",
    ("ollama",): "it only talks to Ollama's server, which runs the model; use `tightkv install` "
    "and restart Ollama, or stop it and use `tightkv run -- ollama serve`",
    ("lms",): "it only talks to LM Studio, which runs the model; use llama-server instead",
}


def innermost(words: list[str]) -> list[str]:
    """The command that is left once wrappers such as `nice -n 5` are taken off."""
    if Path(words[0]).name in _WRAPPERS:
        for index, word in enumerate(words[1:], 1):
            if shutil.which(word):
                return innermost(words[index:])
    return words


def runs_elsewhere(words: list[str]) -> str | None:
    """Why the command's model will be out of the plugin's reach, and the remedy."""
    name = Path(words[0]).name
    if name.startswith("koboldcpp") or (name == "ollama" and sys.platform == "darwin"):
        return "its model runs in a static build of llama.cpp that it brings; use llama-server"
    if name == "service" and {"start", "restart"}.isdisjoint(words):  # Anyone's program, then.
        return None
    if name == "ollama" and words[1:2] in (["serve"], ["start"]):
        return None
    if name == "systemd-run" and "--scope" in words:
        return None
    return next((why for names, why in _ELSEWHERE.items() if name in names), None)
