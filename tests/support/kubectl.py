import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]


def kubectl(plane, *arguments, stdin=None):
    """What it prints, run as the sandbox's administrator in the project's root."""
    flags = f"--kubeconfig={plane.kubeconfig}", f"--cache-dir={plane.root}/kubectl-cache"
    command = [plane.binaries / "kubectl", *flags, *arguments]
    done = subprocess.run(command, input=stdin, capture_output=True, text=True, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    return done.stdout
