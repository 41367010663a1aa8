"""The folder of a sweep: its runs, those that it plans, and its searches for a learning rate."""

from sr_jax.errors import UserError
from sr_jax.runs import formats
from sr_jax.runs.folder import Run
from sr_jax.runtime import storage
from sr_jax.types import Json


class SweepFolder:
    """A folder of runs, with a record of each learning-rate search."""

    def __init__(self, path: storage.PathLike) -> None:
        self.path = storage.locate(path)
        self.report = self.path / "report"
        self._plan = self.path / "sr_jax_plan.json"

    def run(self, name: str) -> Run:
        """The run called `name`."""
        return Run(self.path / name)

    def runs(self, levels: int = 3) -> list[Run]:
        """This folder if it is a run.

        Otherwise the runs up to `levels` folders down, even if they failed to start.
        """
        own = Run(self.path)
        has_files = any(storage.exists(self.path / name) for name in ("config.json", "status.json"))
        if has_files and formats.if_readable(own.config):
            return [own]
        folders = (
            [path for path in storage.entries(self.path) if storage.is_folder(path)]
            if levels
            else []
        )
        below = [run for folder in folders for run in SweepFolder(folder).runs(levels - 1)]
        # A config.json that is not a run's belongs to the user if there are runs beside it.
        # Otherwise it is damaged.
        return below or ([own] if has_files else [])

    def named_runs(self) -> dict[str, Run]:
        """The `runs` by their paths within this folder.

        If the folder itself is a run, its name is empty.
        """
        return {str(run.path)[len(str(self.path)) + 1 :]: run for run in self.runs()}

    def write_plan(self, runs: list[Json]) -> None:
        """Stores the runs of the latest sweep: each one's `name`, its `epochs`, and a digest of its
        `model`.

        A run that waits for a search also has that `search`, and the `names` that it gets with each
        learning rate.
        """
        if formats.if_readable(storage.read_json, self._plan) != runs:
            storage.write_json(self._plan, runs)

    def planned(self) -> dict[str, Json]:
        """The runs of `write_plan`, by their present names.

        A damaged plan gives a warning and no runs.
        """
        try:
            planned: dict[str, Json] = {}
            for run in storage.read_json(self._plan) if storage.exists(self._plan) else ():
                picked = self.search(run["search"]).get("picked") if "search" in run else None
                name = str(run["names"][str(picked)] if picked else run["name"])
                # Until a search has picked, the runs of two models may have one name.
                unique = f"{name} ({len(planned)})" if name in planned and "?" in name else name
                planned[unique] = {"epochs": int(run["epochs"]), "model": run["model"]}
            return planned
        except (UserError, LookupError, TypeError, ValueError) as error:
            Run(self.path).note_damage(
                error if isinstance(error, UserError) else formats.damaged(self._plan, error)
            )
            return {}

    def write_search(self, name: str, record: Json) -> None:
        """Stores the learning rates that were tried and the one that was picked."""
        storage.write_json(self.path / "searches" / f"{name}.json", record)

    def search(self, name: str) -> Json:
        """A stored search, or an empty dict if there is none.

        A damaged one gives a warning and an empty dict.
        """
        file = self.path / "searches" / f"{name}.json"
        try:
            return formats.mapping(file, "picked", "trials") if storage.exists(file) else {}
        except UserError as error:
            Run(self.path).note_damage(error)
            return {}

    def searches(self) -> dict[str, Json]:
        """Every stored search that is whole, by name."""
        files = [file for file in storage.entries(self.path / "searches") if file.suffix == ".json"]
        return {
            file.stem: search
            for file in files
            if not file.name.startswith(".") and (search := self.search(file.stem))
        }
