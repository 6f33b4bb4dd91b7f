"""Stores Tune and Train runs in today's format, for later versions to be tested against.

Run it once, as root, when the format's number goes up: scripts/isolated python tests/formats/make_runs.py
The runs are made under a host name and in a folder that say nothing about the machine.
"""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import trialhead
from trialhead._journal.segments import FORMAT

HERE = Path(__file__).resolve().parent
DISGUISED = 'hostname example && mount --bind "$1" /mnt && cd /mnt && PATH=$2 python workloads.py'


def main():
    target = HERE / f"v{FORMAT}"
    if target.exists():
        sys.exit(f"{target} exists. Runs of a released format stay as they are.")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(HERE / "workloads.py", scratch)
        package = Path(trialhead.__file__).parent
        shutil.copytree(package, f"{scratch}/trialhead", ignore=shutil.ignore_patterns("__pycache__"))
        command = [
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            DISGUISED,
            "sh",
            scratch,
            Path(sys.executable).parent,
        ]
        subprocess.run(command, check=True)
        runs = Path(scratch, "runs")
        for lease in runs.glob("*/_trialhead/leases/*.json"):  # It names this boot of this machine.
            lease.write_text(json.dumps({**json.loads(lease.read_text()), "space": "example"}))
        telling = (str(HERE.parents[1]), sys.prefix, sys.base_prefix, os.path.expanduser("~"), scratch)
        for file in filter(Path.is_file, runs.rglob("*")):
            for word in (*telling, socket.gethostname()):
                if word.encode() in str(file.relative_to(runs)).encode() + file.read_bytes():
                    sys.exit(f"{file.relative_to(runs)} holds {word!r}.")
        shutil.copytree(runs, target)


if __name__ == "__main__":
    main()
