"""`fastmsa.ablate`: every variant of a study, over several seeds."""

import logging
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastmsa.analysis.ablation_studies import STUDIES, Study, modalities_needed
from fastmsa.analysis.ablation_tables import StudyResults
from fastmsa.errors import InputError
from fastmsa.training import files
from fastmsa.training.distributed import World
from fastmsa.training.hardware import Hardware
from fastmsa.training.metrics import flatten
from fastmsa.training.run import train
from fastmsa.training.run_folder import refuse_if_used
from fastmsa.training.settings import check_names, merge_settings, read_config, resolve_settings
from fastmsa.training.sources import Data, TrainingData

logger = logging.getLogger("fastmsa")

DEFAULT_SEEDS = (0, 1, 2)


def ablate(
    model: str,
    data: Data | Sequence[Data],
    out: str | os.PathLike[str],
    *,
    study: str,
    config: str | os.PathLike[str] | None = None,
    seeds: Sequence[int] | None = None,
    progress: bool = True,
    **options: Any,
) -> StudyResults:
    """Train each variant of `study` into `out/VARIANT/seed-N`, and write the tables in `out`.

    The arguments are `fastmsa.train`'s; a variant's own settings win over them. Called again,
    it skips finished runs and resumes the unfinished one.
    """
    chosen = merge_settings(read_config(config) if config else {}, options)
    settings = resolve_settings(model, **chosen)
    check_names(f"{model} study", [study], STUDIES[model])
    if seeds is None:
        seeds = [settings.seed] if "seed" in chosen else DEFAULT_SEEDS
    elif options.get("seed") is not None:
        raise InputError("give either seed or seeds")
    common = asdict(settings) | {"seed": None}
    world = World.join(Hardware.choose(settings.device, settings.precision).device)
    opened = TrainingData.open(data)
    variants = _possible_variants(STUDIES[model][study], opened, settings.without)
    root = Path(out)
    world.on_first(lambda: _claim(root, model, study))

    summaries = {}
    for number, (name, variant) in enumerate(variants.items(), 1):
        if world.is_first:
            logger.info("Variant %d of %d: %s", number, len(variants), name)
        without = [*settings.without, *variant.get("without", ())]
        merged = merge_settings(common, variant, {"without": without})
        summaries[name] = train(
            model, opened, root / name, seeds=seeds, resume=True, progress=progress, **merged
        )
    split = "test" if all("test" in one["mean"] for one in summaries.values()) else "valid"
    means, deviations = (
        {name: flatten(summary[side][split]) for name, summary in summaries.items()}
        for side in ("mean", "std")
    )
    results = StudyResults(split, list(seeds), means, deviations)
    world.on_first(lambda: _write_tables(root, results))
    return results


def _possible_variants(study: Study, data: TrainingData, without: list[str]) -> Study:
    """Without vision in the data, a row "without vision" would only repeat the full model."""
    present = {name for one in data.datasets.values() for name in one.splits["train"].modalities}
    possible = {}
    for name, variant in study.items():
        if missing := modalities_needed(variant) - present.difference(without):
            logger.warning("Leaving out %s: there is no %s", name, " or ".join(missing))
        else:
            possible[name] = variant
    return possible


def _claim(root: Path, model: str, study: str) -> None:
    file = root / "study.json"
    identity = {"format_version": files.FORMAT_VERSION, "model": model, "study": study}
    if not file.exists():
        refuse_if_used(root, "choose another --out")
        root.mkdir(parents=True, exist_ok=True)
        files.write_json(file, identity)
    elif files.read_versioned(file) != identity:
        raise InputError(f"{root} holds another study; choose another --out")


def _write_tables(root: Path, results: StudyResults) -> None:
    files.write_text(root / "results.csv", results.csv())
    files.write_text(root / "results.md", results.markdown())
    files.write_text(root / "results.tex", results.latex())
