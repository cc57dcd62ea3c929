"""Calling kubectl in one namespace."""

import json
import subprocess
from dataclasses import dataclass
from typing import Any

from shared.errors import OutsideError
from shared.logs import logger
from tools.submission import program


@dataclass(frozen=True)
class Kubectl:
    namespace: str | None = None  # None is that of the current context

    def words(self, *arguments: str) -> list[str]:
        return ["kubectl", *([f"--namespace={self.namespace}"] if self.namespace else []), *arguments]

    def __call__(self, *arguments: str, manifest: Any = None) -> str:
        text = json.dumps(manifest) if manifest else ""
        command = [program("kubectl"), *self.words(*arguments)[1:], *["--filename=-"] * bool(manifest)]
        process = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
        if process.returncode:
            raise OutsideError(f"kubectl failed: {process.stderr.strip()}")
        if process.stderr.strip():
            logger.warning(process.stderr.strip())
        return process.stdout

    def get(self, *arguments: str) -> Any:
        """An object or a list of them; None if there is none."""
        return json.loads(self("get", *arguments, "--ignore-not-found", "--output=json") or "null")

    def items(self, *arguments: str) -> list[Any]:
        """The oldest first."""
        found = (self.get(*arguments) or {}).get("items", [])
        return sorted(found, key=lambda each: each["metadata"]["creationTimestamp"])

    def last_warning(self, name: str) -> str:
        events = self.items("events", f"--field-selector=type=Warning,involvedObject.name={name}")
        return str(events[-1]["message"]) if events else ""

    def why_pending(self, pod: Any) -> str:
        """What a pod that does not run yet is waiting for."""
        waiting = [each["state"].get("waiting", {}) for each in pod["status"].get("containerStatuses", ())]
        return str(self.last_warning(pod["metadata"]["name"]) or (waiting and waiting[0].get("reason")) or "a node")
