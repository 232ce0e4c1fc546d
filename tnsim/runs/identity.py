"""Whether a configuration may continue a stored run: all that shaped the state must be the same."""

from pathlib import Path
from typing import Any

from tnsim.errors import InputError
from tnsim.inputs.values import shown
from tnsim.model.observables import ObservableSpec
from tnsim.runs.checkpoint import Record
from tnsim.runs.config import Config, used_parameters
from tnsim.runs.job import Job


def _shaping(config: Config, begun: int, start: Any) -> dict[str, Any]:
    plain = config.plain()
    stages = plain["stages"][:begun]
    if isinstance(start, dict):  # a stored start is known by its content, wherever it now lies
        plain["state"]["start"] = {"file": f"content {start['digest'][:16]}"}
    return {
        **{key: plain[key] for key in ("lattice", "model", "state")},
        "run": {"seed": config.run.seed},
        "stages": dict(enumerate(stages)),
        "parameters": used_parameters(plain["parameters"], [plain["model"], stages]),
    }


def _same(old: Any, new: Any) -> bool:
    """A stage's `model` is kept as typed, so its numbers may be text in one place and not in the other."""
    try:
        return old == new or complex(old) == complex(new)
    except TypeError, ValueError:
        return False


def _difference(old: Any, new: Any, key: str) -> tuple[str, Any, Any] | None:
    if (
        isinstance(old, list)
        and isinstance(new, list)
        and len(old) == len(new)
        and any(isinstance(item, dict | list | str) for item in old)
    ):
        old, new = dict(enumerate(old)), dict(enumerate(new))
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return None if _same(old, new) else (key, old, new)
    found = (_difference(old.get(name), new.get(name), f"{key}.{name}".lstrip(".")) for name in old | new)
    return next(filter(None, found), None)


def check_same_run(record: Record, job: Job, folder: Path) -> None:
    old, begun, start = Config.parse(record.config | {"measure": None}), record.stage + (record.clock is not None), None
    if file := job.config.state.file:
        # The checkpoint does not need a start that has been deleted since, even if the whole study has moved.
        was = old.state.file
        gone = was is not None and not (file.exists() or was.exists()) and was.parts[-2:] == file.parts[-2:]
        # In a walk, the point before may have been extended since.
        start = record.start if gone or (folder / "walk.json").exists() else job.start()[1]
    found = _difference(_shaping(old, begun, record.start), _shaping(job.config, begun, start), "")
    if found:
        key, then, now = found
        more = " To go on from the stored state, add a stage instead." * key.startswith("stages")
        raise InputError(
            f"{key} was {shown(then)} when {folder / 'state.h5'} was made, and is now {shown(now)}. That would be "
            f"another state. Change it back, or choose another --out.{more}"
        )


def redefined_observables(record: Record, config: Config) -> list[str]:
    """The names that meant something else when the checkpoint was made."""
    defaults = ObservableSpec(op="I").plain()  # an earlier version stored fewer keys

    def meanings(plain: dict[str, Any]) -> dict[str, Any]:
        return {
            ObservableSpec.model_construct(**own).title: (own, used_parameters(plain["parameters"], own["terms"]))
            for own in [defaults | own for own in plain["measure"]["observables"]]
        }

    before = meanings(record.config)
    return [title for title, now in meanings(config.plain()).items() if before.get(title, now) != now]
