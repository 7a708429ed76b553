"""The harness's own record, and the watches that feed it."""

import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

from reslice.sandbox.client import Client

RETRY_SECONDS = 0.2


class Journal:
    """Threads may share one. Each entry is on disk at once, so a broken run leaves its story."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._lock = threading.Lock()

    def write(self, event: str, **fields) -> None:
        with self._lock, self._path.open("a") as file:
            print(json.dumps({"event": event, "time": time.time(), **fields}), file=file)


def follow(client: Client, path: str, seen: Callable[[dict, bool], None], over: threading.Event):
    """Pass each version of each object to `seen`, with whether it is gone. Survives outages."""
    known = {}

    def note(item: dict, gone: bool) -> None:
        known[item["metadata"]["uid"]] = item
        if gone:
            del known[item["metadata"]["uid"]]
        seen(item, gone)

    def list_and_watch() -> None:
        listed = client.get(path)
        for uid in known.keys() - {item["metadata"]["uid"] for item in listed["items"]}:
            note(known[uid], True)
        for item in listed["items"]:
            note(item, False)
        for event in client.watch(path, resourceVersion=listed["metadata"]["resourceVersion"]):
            if event["type"] == "ERROR" or over.is_set():
                return
            note(event["object"], event["type"] == "DELETED")

    def run() -> None:
        while not over.is_set():
            with suppress(OSError, HTTPException, json.JSONDecodeError):
                list_and_watch()
            over.wait(RETRY_SECONDS)

    threading.Thread(target=run, daemon=True).start()
