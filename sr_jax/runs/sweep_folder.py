"""The folder of a sweep: its runs, those that it plans, and its searches."""

from sr_jax.errors import UserError
from sr_jax.runs import searches, upgrade
from sr_jax.runs.damage import damaged, if_readable, read_mapping
from sr_jax.runs.folder import Run
from sr_jax.runtime import storage
from sr_jax.types import Json

_WRONG_CONTENT = (LookupError, TypeError, ValueError)


class SweepFolder:
    """A folder of runs, with a record of each search.

    Attributes:
      damage: a message for each damaged file of its own that was found and skipped.
    """

    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.locate(path)
        self.report = self.path / "report"
        self._plan = self.path / "sr_jax_plan.json"
        self._as_run = Run(self.path)
        self.damage = self._as_run.damage

    def run(self, name: str) -> Run:
        """The run called `name`."""
        return Run(self.path / name)

    def runs(self, levels: int = 3) -> list[Run]:
        """This folder if it is a run.

        Otherwise the runs up to `levels` folders down, even if they failed to start.
        """
        own = Run(self.path)
        has_files = any(storage.exists(self.path / name) for name in ("config.json", "status.json"))
        if has_files and if_readable(own.config):
            return [own]
        folders = [
            path for path in storage.entries(self.path) if levels and storage.is_folder(path)
        ]
        below = [run for folder in folders for run in SweepFolder(folder).runs(levels - 1)]
        # A config.json that is not a run's belongs to the user if there are runs beside it.
        # Otherwise it is damaged.
        return [own] if has_files and not below else below

    def named_runs(self) -> dict[str, Run]:
        """The `runs` by their paths within this folder.

        If the folder itself is a run, its name is empty.
        """
        return {str(run.path)[len(str(self.path)) + 1 :]: run for run in self.runs()}

    def write_plan(self, runs: list[Json]) -> None:
        """Stores the runs of the latest sweep.

        Each has a `name`, `epochs`, a `model_name`, and a digest of its `model`.

        A run that waits for a search also has that `search`, and the `names` that it gets with each
        winner.
        """
        if if_readable(storage.read_json, self._plan) != runs:
            storage.write_json(self._plan, runs)

    def planned(self) -> dict[str, Json]:
        """The runs of `write_plan`, by their present names.

        A damaged plan gives a warning and no runs.
        """
        if not storage.exists(self._plan):
            return {}
        with self._as_run.skipping_damage():
            runs = storage.read_json(self._plan)
            try:
                return self._by_present_name(runs)
            except _WRONG_CONTENT as error:
                raise damaged(self._plan, error) from error
        return {}

    def _by_present_name(self, runs: list[Json]) -> dict[str, Json]:
        planned: dict[str, Json] = {}
        for run in runs:
            picked = self.search(run["search"]).get("picked_values") if "search" in run else None
            name = str(run["names"][searches.key_of(picked)] if picked else run["name"])
            # Until a search has picked, the runs of two models may have one name.
            if name in planned and "?" in name:
                name = f"{name} ({len(planned)})"
            planned[name] = {
                "epochs": int(run["epochs"]),
                "model": run["model"],
                "model_name": run.get("model_name"),
            }
        return planned

    def write_search(self, name: str, record: Json) -> None:
        """Stores the values that were tried and those that were picked."""
        storage.write_json(self.path / "searches" / f"{name}.json", record)

    def search(self, name: str) -> Json:
        """A stored search, or an empty dict if there is none.

        A damaged one gives a warning and an empty dict.
        """
        file = self.path / "searches" / f"{name}.json"
        if not storage.exists(file):
            return {}
        try:
            return upgrade.search(read_mapping(file, "picked", "trials"))
        except _WRONG_CONTENT as error:
            self._as_run.note_damage(
                error if isinstance(error, UserError) else damaged(file, error)
            )
            return {}

    def searches(self) -> dict[str, Json]:
        """Every stored search that is whole, by name."""
        names = [
            file.stem
            for file in storage.entries(self.path / "searches")
            if file.match("[!.]*.json")
        ]
        records = {name: self.search(name) for name in names}
        return {name: record for name, record in records.items() if record}
