"""Runs commands, writes files and waits, for the other modules here."""

import json
import shlex
import subprocess
import time


class CommandError(OSError):
    pass


def run(*argv, stdin="", timeout=900, **options):
    """Return what the command prints."""
    argv = [str(word) for word in argv]
    done = subprocess.run(
        argv, input=stdin, capture_output=True, text=True, timeout=timeout, **options
    )
    if done.returncode:
        raise CommandError(f"{shlex.join(argv)}\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return done.stdout


def run_confined(*argv, **options):
    """Like `run`, but whatever the command mounts or starts ends with it."""
    namespaces = "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"
    return run("unshare", *namespaces, *argv, **options)


def write(path, content, mode=0o644):
    """Write text as it is, and anything else as JSON."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content, indent=1))
    path.chmod(mode)


def wait_for(what, condition, timeout=120):
    """Return the first truthy result. It polls slowly, since most conditions start a kubectl."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            if result := condition():
                return result
        except OSError as error:
            result = error
        assert time.monotonic() < deadline, f"Waited {timeout} s in vain for {what}. Got: {result}"
        time.sleep(0.5)
