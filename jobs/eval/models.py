"""The one or two models of a run, opened but not loaded."""

from urllib.parse import urlsplit

from jobs.eval.settings import EvalSettings
from shared.data.template import TemplateOptions
from shared.engines.client import Client, api_key, connect
from shared.evaluation.local import LocalModel
from shared.evaluation.opening import open_any_model
from shared.evaluation.served import ServedModel
from shared.job import JobBase
from shared.model.tiny import save_tiny_model
from shared.run.lineage import Prompting, prompting_of

Model = LocalModel | ServedModel


def trained_prompting(settings: EvalSettings, name: str) -> Prompting:
    return Prompting() if settings.smoke or "://" in name else prompting_of(name)


def open_models(job: JobBase[EvalSettings]) -> dict[str, Model]:
    """By the names `against`, if there is one, and `model`."""
    settings, models = job.settings, dict[str, Model]()
    if settings.against and settings.is_against_server:
        client, wanted = _against_client(settings, settings.against), settings.against_served_model
        models["against"] = ServedModel(client, wanted, settings.template_kwargs, "--against-served-model")
    elif settings.against:
        models["against"] = _open_local(job, "against", job.spec.pinned("against"))
    if settings.server:
        wanted = settings.served_model or (settings.model if "model" not in job.spec.defaults else None)
        models["model"] = ServedModel(connect(settings, settings.server), wanted, settings.template_kwargs)
    else:
        name = str(save_tiny_model(job.scratch / "smoke")) if settings.smoke else job.spec.pinned("model")
        models["model"] = _open_local(job, "model", name)
    return models


def _against_client(settings: EvalSettings, url: str) -> Client:
    is_elsewhere = settings.server and urlsplit(settings.server)[:2] != urlsplit(url)[:2]
    if settings.against_key_file:
        key = api_key(settings.model_copy(update={"api_key_file": settings.against_key_file}))
    else:
        key = "" if is_elsewhere else api_key(settings)
    return Client(url, key, 60 * settings.request_minutes)


def _open_local(job: JobBase[EvalSettings], setting: str, name: str) -> LocalModel:
    settings = job.settings
    switches = trained_prompting(settings, name).switches | settings.template_kwargs
    options = TemplateOptions(switches, TemplateOptions.date_of_run(job.spec))
    model = open_any_model(name, job.compute, options, settings.trust_remote_code, job.stack, settings.dry_run)
    model.name = "a tiny random model" if settings.smoke and setting == "model" else getattr(settings, setting)
    return model
