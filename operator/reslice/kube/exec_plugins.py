"""Runs a kubeconfig's credential plugin so that it can prompt its user, as under kubectl."""

import asyncio
import contextlib
import json
import os
from asyncio.subprocess import DEVNULL, PIPE
from typing import Any

from kubernetes.aio.config import ConfigException, kube_config

from reslice.model.records import Json


class _Plugin:
    def __init__(self, section: Any) -> None:
        """`section` is the client's view of a user's `exec`. It raises for a missing key."""
        self._version = section["apiVersion"]
        self._command = [section["command"], *(section.safe_get("args") or ())]
        self._variables = {each["name"]: each["value"] for each in section.safe_get("env") or ()}
        self._mode = section.safe_get("interactiveMode")

    async def run(self) -> Json:
        """Returns the credential. No message quotes the plugin's output, which holds secrets."""
        is_interactive = self._mode != "Never" and os.isatty(0)
        if self._mode == "Always" and not is_interactive:
            raise ConfigException("the credential plugin needs a terminal as standard input")
        request = {"apiVersion": self._version, "kind": "ExecCredential"}
        info = json.dumps(request | {"spec": {"interactive": is_interactive}})
        process = await asyncio.create_subprocess_exec(
            *self._command,
            env=os.environ | self._variables | {"KUBERNETES_EXEC_INFO": info},
            stdin=DEVNULL if self._mode == "Never" else None,
            stdout=PIPE,
        )
        try:
            output, _ = await process.communicate()
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.kill()  # If we are cancelled, it must not go on reading the terminal.
        if process.returncode:
            raise ConfigException(f"the credential plugin ended with status {process.returncode}")
        with contextlib.suppress(ValueError, KeyError, TypeError):
            answer = json.loads(output)
            if answer["apiVersion"] == self._version:
                return dict(answer["status"])
        raise ConfigException(f"the credential plugin gave no ExecCredential of {self._version}")


def let_plugins_prompt() -> None:
    """The client keeps a plugin's stderr until it has failed, and has no setting for that."""
    kube_config.ExecProvider = _Plugin  # type: ignore[attr-defined, assignment]
