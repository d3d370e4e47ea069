"""The mode and the key that wandb will use, whether its server answers, and how to stop waiting for it."""

import netrc
import os
import sys
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import requests
import wandb

from trainrig import ConfigError

_OUTAGE = (408, 429, *(each for each in range(500, 600) if each != HTTPStatus.NOT_IMPLEMENTED))


def usable_mode(mode: str | None) -> str:
    settings = wandb.setup().settings
    mode = mode or {"dryrun": "offline"}.get(settings.mode, settings.mode)
    if mode not in ("offline", "disabled") and not _has_key(settings) and not _is_interactive():
        raise ConfigError(
            "there is no API key, and no terminal to ask for one. Set WANDB_API_KEY, run 'wandb login', "
            "or use offline mode: {name: wandb, args: {mode: offline}}."
        )
    return mode


def mode_after_login(mode: str) -> str:
    """At wandb's question for a key, the user may choose to work offline."""
    settings = wandb.setup().settings
    if mode in ("offline", "disabled") or _has_key(settings) or wandb.login(verify=False):
        return mode
    return str(settings.mode)


def check_server(run_path: str | None, seconds: float) -> None:
    """Raise in an outage. A refusal is an answer, which wandb explains better."""
    settings = wandb.setup().settings
    proxies = {"http": settings.http_proxy, "https": settings.https_proxy}

    def ask(path: str, body: dict[str, str], auth: Any) -> None:
        with suppress(requests.exceptions.SSLError):
            response = requests.post(
                f"{settings.base_url}/{path}",
                json=body,
                auth=auth,
                headers=settings.x_extra_http_headers,
                proxies={scheme: url for scheme, url in proxies.items() if url},
                verify=not settings.insecure_disable_ssl,
                timeout=seconds,
            )
            if response.status_code in _OUTAGE:
                response.raise_for_status()

    ask("graphql", {"query": "query Viewer { viewer { id } }"}, settings.api_key and ("api", settings.api_key))
    if run_path:  # Rows go to a service apart. With no key, the request cannot count as a sign of life of the run.
        ask(f"files/{run_path}/file_stream", {}, lambda request: request)


def stop_uploading() -> None:
    """End the process that wandb has started. Nothing else stops its retries, and the exit would wait for it."""
    for child in psutil.Process().children():
        with suppress(psutil.NoSuchProcess):
            if child.name().startswith("wandb-core"):
                child.kill()
                child.wait()
                with suppress(Exception, SystemExit):  # It reports that death. The next run then starts another.
                    wandb.teardown()


def _has_key(settings: Any) -> bool:
    if settings.api_key or any(map(os.environ.get, ("WANDB_API_KEY", "WANDB_IDENTITY_TOKEN_FILE"))):
        return True
    files = [os.environ["NETRC"]] if "NETRC" in os.environ else [Path.home() / ".netrc", Path.home() / "_netrc"]
    address = urlsplit(settings.base_url)
    logins = [netrc.netrc(file).hosts for file in files if Path(file).is_file()]
    return any(host in hosts for hosts in logins for host in (address.netloc, address.hostname))


def _is_interactive() -> bool:
    return "ipykernel" in sys.modules or all(each is not None and each.isatty() for each in (sys.stdin, sys.stderr))
