"""The batch jobs, each a folder that imports only itself and `shared`, and the commands over their runs."""

import importlib
import pkgutil

from shared.config.settings import JobSettings


def job_names() -> list[str]:
    return sorted(module.name for module in pkgutil.iter_modules(__path__) if module.ispkg)


def settings_class(job: str) -> type[JobSettings]:
    kind: type[JobSettings] = getattr(importlib.import_module(f"jobs.{job}.settings"), f"{job.title()}Settings")
    return kind
