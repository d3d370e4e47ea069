"""Reaches MLflow, and tells a wrong setting from an outage."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from mlflow import MlflowClient
from mlflow.environment_variables import (
    MLFLOW_HTTP_REQUEST_MAX_RETRIES,
    MLFLOW_HTTP_REQUEST_TIMEOUT,
    MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT,
)
from mlflow.exceptions import ERROR_CODE_TO_HTTP_STATUS, InvalidUrlException, MlflowException
from mlflow.store.db.db_types import DATABASE_ENGINES
from sqlalchemy import URL, NullPool, create_engine
from sqlalchemy.exc import OperationalError

from trainrig import ConfigError, scratch_folder

_ADVICE = "Check its tracking_uri, or MLFLOW_TRACKING_URI, and the credentials."
_TRY_LATER = (408, 429)
_WRONG_SETTING = re.compile(
    "CERTIFICATE_VERIFY_FAILED|WRONG_VERSION_NUMBER|not in a valid JSON format"  # What answers is no MLflow of yours.
    "|authentication failed|Access denied|Login failed|Unknown database|does not exist"  # A database refuses.
)
_overrides: ContextVar[dict[str, float] | None] = ContextVar("overrides", default=None)


class Connection:
    def __init__(self, uri: str | None, work_dir: Path) -> None:
        self.work_dir = work_dir
        self._own_database = None if uri else work_dir / "mlflow.db"
        self._uri = uri or _sqlite_uri(work_dir / "mlflow.db")
        address = urlsplit(self._uri)
        self._engine = address.scheme.partition("+")[0]
        if address.scheme in ("http", "https") and not address.hostname:  # MLflow would ask a host called `api`.
            raise ConfigError(f"mlflow cannot use an address without a host. {_ADVICE}")

    @property
    def artifacts(self) -> str | None:
        """A server or a platform has a place for them. For a database, MLflow would choose the current folder."""
        return (self.work_dir / "mlartifacts").as_uri() if self._engine in DATABASE_ENGINES else None

    @cached_property
    def client(self) -> MlflowClient:
        if self._own_database and not self._own_database.exists():
            # It takes seconds, and one that a kill left half made would fail every later run in the work folder.
            with scratch_folder(self.work_dir) as scratch:
                MlflowClient(_sqlite_uri(scratch / "mlflow.db")).search_experiments(max_results=1)
                os.replace(scratch / "mlflow.db", self._own_database)
        self._check_database_server()
        return MlflowClient(self._uri)

    def check(self, experiment: str) -> None:
        self._check_database_server()
        if self._engine not in DATABASE_ENGINES:
            self.client.get_experiment_by_name(experiment)

    def end_run(self, run_id: str, status: str) -> None:
        """MLflow then prints links to the run, which must not show a password that the address has."""
        quiet = {MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT.name: True} if "@" in self._uri else {}
        with _overridden({**(_overrides.get() or {}), **quiet}):
            self.client.set_terminated(run_id, status)

    @contextmanager
    def refusals_explained(self) -> Iterator[None]:
        try:
            yield
        except ConfigError:
            raise
        except Exception as error:
            if self._is_outage(error):
                raise
            raise ConfigError(f"mlflow cannot use {self._own_database or self._uri}: {error}\n{_ADVICE}") from None

    def _check_database_server(self) -> None:
        """MLflow's client would try for minutes."""
        if self._engine in DATABASE_ENGINES and self._engine != "sqlite":
            create_engine(self._uri, poolclass=NullPool).connect().close()

    def _is_outage(self, error: Exception) -> bool:
        if self._engine == "sqlite":
            return "database is locked" in str(error)
        if isinstance(error, InvalidUrlException) or _WRONG_SETTING.search(str(error)):
            return False
        if isinstance(error, MlflowException):
            status = ERROR_CODE_TO_HTTP_STATUS.get(error.error_code, 500)
            return status >= 500 or status in _TRY_LATER
        return isinstance(error, OSError | OperationalError)


@contextmanager
def limited(seconds: float | None) -> Iterator[None]:
    """On this thread, a request is made once and has so long to be answered, unless the user has set that time.

    MLflow's own retries take minutes, draw from the `random` that training uses, and could deliver a batch after a
    later process has sent it again.
    """
    values: dict[str, float] = {MLFLOW_HTTP_REQUEST_MAX_RETRIES.name: 0}
    if seconds and not MLFLOW_HTTP_REQUEST_TIMEOUT.defined:
        values[MLFLOW_HTTP_REQUEST_TIMEOUT.name] = seconds
    with _overridden(values):
        yield


@contextmanager
def _overridden(values: dict[str, float]) -> Iterator[None]:
    before = _overrides.set(values)
    try:
        yield
    finally:
        _overrides.reset(before)


def _allow_override(variable: Any) -> None:
    """MLflow has these settings only for the whole process, where they would also change the user's own calls."""
    from_environment = variable.get
    variable.get = lambda: (_overrides.get() or {}).get(variable.name, from_environment())


def _sqlite_uri(database: Path) -> str:
    return URL.create("sqlite", database=str(database)).render_as_string()


_allow_override(MLFLOW_HTTP_REQUEST_MAX_RETRIES)
_allow_override(MLFLOW_HTTP_REQUEST_TIMEOUT)
_allow_override(MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT)
