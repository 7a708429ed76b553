"""The geometry table that allows what the imported files did."""

from collections.abc import Iterable, Mapping

from reslice.cli.importing import parted
from reslice.cli.importing.parted import OTHER_PROFILES
from reslice.model.families import Family, family_of, model_key
from reslice.model.records import Json
from reslice.model.tables import Geometry, Table
from reslice.model.text import listed, quoted
from reslice.planning.gpus.rules import Rules


class Allowed:
    def __init__(self) -> None:
        self.notes: list[str] = []
        self._geometries: dict[str, dict[Geometry, None]] = {}
        self._spellings: dict[str, str] = {}
        self._unlimited: set[str] = set()

    def add_table(self, table: Table) -> None:
        for model in table.models:
            wanted = tuple(Geometry(g.counts) for g in table.for_model(model) or ())
            family = family_of(model)
            if not (family and model_key(model) in map(model_key, family.models)):
                self.notes.append(
                    f"The model {quoted(model)} is none that reslice knows. Its entry is kept, "
                    "and applies only to a GPU of just that name."
                )
            flaws = _flaws(family, wanted) if family and family.profiles else {}
            for geometry, flaw in flaws.items() if family else ():
                self.notes.append(f"Not carried over: {geometry} on the {model}: {flaw}.")
            self._allow([model], [geometry for geometry in wanted if geometry not in flaws])

    def add_configs(self, configs: Mapping[str, parted.Config]) -> None:
        unknown: dict[str, None] = {}
        for name, config in configs.items():
            for outcome in config.outcomes:
                if outcome.board and not outcome.family:
                    unknown |= dict.fromkeys([outcome.board] if outcome.profiles else ())
                    continue
                for geometry in dict.fromkeys(outcome.layouts.values()):
                    if geometry.counts and (flaw := self._add(geometry, config, outcome)):
                        self.notes.append(
                            f"Not carried over: {geometry} of {quoted(name)}: {flaw}."
                        )
        if unknown:
            self.notes.append(
                f"Not carried over: the layouts for {listed(unknown)}, of which reslice does not "
                "know the model. A model with no entry may take any layout."
            )

    def _add(
        self, geometry: Geometry, config: parted.Config, outcome: parted.Outcome
    ) -> str | None:
        """Returns why no model was given it."""
        if odd := [name for name, _ in geometry.counts if not parted.is_profile(name)]:
            return f"reslice carves only whole instances such as 3g.40gb, not {quoted(odd[0])}"
        known = [family for family in config.families_of(outcome) if family.profiles]
        flaws = {family.family: _flaws(family, (geometry,)).get(geometry) for family in known}
        for family in known:
            if OTHER_PROFILES.get(family.family, set()) & dict(geometry.counts).keys():
                flaws[family.family] = None
                self._unlimited.update(map(model_key, family.models))
                self.notes.append(
                    f"The {family.models[0]} may take any layout: the names of its profiles vary "
                    "by board, and an entry would fit only some."
                )
            elif not flaws[family.family]:
                self._allow(family.models, [geometry])
        if not all(flaws.values()):
            return None
        if outcome.family:
            cause = flaws.get(outcome.family.family, "its profiles are not known")
            return f"on the {outcome.family.family}, {cause}"
        return "no model that reslice knows can build it"

    def _allow(self, models: Iterable[str], geometries: list[Geometry]) -> None:
        for model in models:
            spelling = self._spellings.setdefault(model_key(model), model)
            self._geometries.setdefault(spelling, {}).update(dict.fromkeys(geometries))

    def entries(self) -> list[Json]:
        """Models that are allowed the same share an entry."""
        groups: dict[tuple[Geometry, ...], list[str]] = {}
        for model, geometries in self._geometries.items():
            if model_key(model) not in self._unlimited:
                groups.setdefault(tuple(geometries), []).append(model)
        return [
            {"models": models, "allowedGeometries": [dict(g.counts) for g in geometries]}
            for geometries, models in groups.items()
        ]


def _flaws(family: Family, geometries: tuple[Geometry, ...]) -> dict[Geometry, str]:
    return Rules(family.grid, geometries).skipped
