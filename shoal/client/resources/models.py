"""The client's methods for registered models."""

from collections.abc import Iterator
from pathlib import Path

import httpx

from shoal import wire
from shoal.client.connection import Connection
from shoal.client.rest import route
from shoal.comparison import differences
from shoal.model_wire import Model, NewModel
from shoal.spec import Mode

_COPY_S = 3600.0


class Models(Connection):
    def register_model(self, model: NewModel) -> Model:
        """Keeps a job's checkpoint or outputs, or a search's best trial's, as the next version of a name."""
        # The server answers once it has copied the outputs.
        return self._api.with_timeout(_COPY_S).send(Model, "POST", route("models"), model)

    def model(self, reference: str) -> Model:
        """A model, by `NAME` or `TENANT/NAME`. Add `:VERSION` for any version but the newest."""
        return self._api.get(Model, _model_route(reference))

    def models(
        self,
        *,
        tenant: str | None = None,
        name: str | None = None,
        metric: str | None = None,
        mode: Mode = "max",
        min: float | None = None,
        max: float | None = None,
    ) -> Iterator[Model]:
        """Models, newest first. With a `metric`, those where it lies from `min` to `max`, best first."""
        url = route("models", tenant=tenant, name=name, metric=metric, mode=mode, min=min, max=max)
        return self._api.items(Model, url)

    def compare_models(self, *references: str) -> dict[str, list[float | str | None]]:
        """A row for each metric, and for each setting that differs, with a value for each model."""
        models = [self.model(reference) for reference in references]
        rows: dict[str, list[float | str | None]] = {"model": [one.reference for one in models]}
        for name in sorted({name for one in models for name in one.metrics}):
            rows[f"metrics.{name}"] = [one.metrics.get(name) for one in models]
        for name, values in differences([one.spec for one in models if one.spec]).items():
            known = iter(values)
            rows[name] = [next(known) if one.spec else None for one in models]
        return rows

    def model_files(self, reference: str) -> Iterator[wire.Output]:
        """A model's files, by path."""
        return self._api.items(wire.Output, _model_route(reference, "files"))

    def download_model(self, reference: str, folder: str | Path) -> Path:
        """Saves a model in a folder. Returns its `model.safetensors`, or for outputs the folder."""
        model, folder = self.model(reference), Path(folder)  # A newer version may appear meanwhile.
        if model.output is None:
            name = "model.safetensors"
            return self._api.download(_model_route(model.reference, name), folder, name)
        for file in list(self.model_files(model.reference)):
            self._api.download(_model_route(model.reference, "files", file.path), folder, file.path)
        return folder

    def share_model(self, reference: str, tenant: str, shared: bool = True) -> Model:
        """Lets another tenant see a version, download it and start jobs from it; or stops sharing it."""
        return self._api.send(Model, "PUT" if shared else "DELETE", _model_route(reference, "shares", tenant))

    def remove_model(self, reference: str) -> None:
        """Removes one version of a model."""
        self._api.request("DELETE", _model_route(reference))


def _model_route(reference: str, *parts: str) -> httpx.URL:
    tenant, _, model = reference.rpartition("/")
    return route("models", model, *parts, tenant=tenant or None)
