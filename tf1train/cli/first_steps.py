"""demo and configs: what a new user needs from an installed copy."""

import json
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Sequence

from tf1train import packages, sources
from tf1train.cli.command import Command
from tf1train.errors import UsageError
from tf1train.records.creating.digits import write_digits

_CONFIGS = sources.ROOT / "configs"
_DEMO_FOLDER = Path("out/demo")  # As digits.yaml has it.


class Demo(Command):
    name = "demo"
    usage = "tf1train demo"
    summary = f"train on handwritten digits with 1 ps and 2 sync workers, in {_DEMO_FOLDER}, and predict"

    def run(self, arguments: Sequence[str]) -> int:
        if self.parse(arguments)[1]:
            raise UsageError("demo takes no arguments", f"It writes to {_DEMO_FOLDER} under the working directory.")
        packages.check_tensorflow()
        samples = write_digits(_DEMO_FOLDER)
        job = _DEMO_FOLDER / "job"
        shutil.rmtree(job, ignore_errors=True)
        try:
            cluster = ["local", "--workers", 2, "--ps", 1]
            metrics = json.loads(_tf1train(*cluster, "--", "--config", _CONFIGS / "digits.yaml"))
            predictions = _tf1train("predict", "--job_dir", job, *samples)
        except subprocess.CalledProcessError as failed:  # It has said why.
            return failed.returncode
        for found, label in zip(map(json.loads, predictions.splitlines()), samples.values()):
            print(f"{found['file']}: predicted {found['classes']} ({max(found['probabilities']):.0%}), truly {label}")
        print(f"\nHeld-out accuracy: {metrics['accuracy']:.1%} on {metrics['examples']} digits")
        print(f"The exported model is in {job / 'export'}")
        return 0


def _tf1train(*arguments: object) -> str:
    words = [str(each) for each in arguments]
    print("\n$ tf1train", *map(shlex.quote, words), flush=True)
    return subprocess.check_output([sys.executable, "-m", "tf1train", *words], text=True)


class Configs(Command):
    name = "configs"
    usage = "tf1train configs [NAME]"
    summary = "list the ready config files, or print one"

    def run(self, arguments: Sequence[str]) -> int:
        words, files = self.parse(arguments)[1], sorted(_CONFIGS.iterdir())
        chosen = [file for file in files if words in ([file.name], [file.stem])]
        if words and not chosen:
            names = ", ".join(file.name for file in files)
            raise UsageError(f"there is no config called {' '.join(words)}", f"They are {names}.")
        print(chosen[0].read_text() if chosen else "".join(f"{file}\n" for file in files), end="")
        return 0
