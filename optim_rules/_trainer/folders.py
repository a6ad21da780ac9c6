"""The checkpoints in a folder: which one is the newest, and removing the others.

Each save goes to a new numbered subfolder, which Orbax commits. Nothing is ever renamed or
overwritten, so the same steps are safe on a disk and in a bucket.
"""

import json
import os
import re

import orbax.checkpoint as ocp
from etils import epath

_PARTS = {"version", "params", "opt_state", "average", "rounding", "model_state", "nnx_state"}
_NUMBERED = re.compile(rf"([0-9]+)({re.escape(ocp.utils.TMP_DIR_SUFFIX)}.*)?")
_DATA = re.compile(
    r"_sharding|array_metadatas|commit_success\.txt|d|manifest\.ocdbt.*|ocdbt\.process_[0-9]+"
)
_STARTED = "_CHECKPOINT_METADATA"
_TREE = "_METADATA"


def as_path(folder: str | os.PathLike[str]) -> epath.Path:
    """A URL as it is, and a local path with its links followed."""
    name = os.fspath(folder)
    return epath.Path(name if "://" in name else os.path.realpath(name))


def newest_first(folder: epath.Path) -> list[epath.Path]:
    """The committed checkpoints of `Trainer.save`."""
    return [path for path in _places(folder) if _is_committed(path) and _is_ours(path)]


def foreign(folder: epath.Path) -> list[epath.Path]:
    """Committed checkpoints that something else wrote, where those of `Trainer.save` would be."""
    started = [path for path in _places(folder) if (path / _STARTED).exists()]
    return [path for path in started if _is_committed(path) and not _is_ours(path)]


def next_place(folder: epath.Path) -> epath.Path:
    """The subfolder for the next save.

    It is also beyond any save that was interrupted, whose writer may still be at work.
    """
    return folder / str(max(map(_number, _numbered(folder)), default=0) + 1)


def remove_older(checkpoint: epath.Path) -> None:
    """Removes what earlier saves left beside a checkpoint, whole or not."""
    for path in _places(checkpoint.parent):
        is_numbered = path.parent == checkpoint.parent
        if not is_numbered or _number(path) < _number(checkpoint):
            _remove(path)


def remove_unfinished(checkpoint: epath.Path) -> None:
    """Gives back the space of a save that has failed."""
    for path in _numbered(checkpoint.parent):
        if _number(path) == _number(checkpoint) and not _is_committed(path):
            _remove(path)


def _places(folder: epath.Path) -> list[epath.Path]:
    """Where a checkpoint may be, the newest first.

    Format 3 had it in the folder itself, or beside it if a save was cut off while it swapped them.
    """
    new = folder.parent / f"{folder.name}.optim-rules-new"
    old = folder.parent / f"{folder.name}.optim-rules-old"
    beside = [] if "://" in os.fspath(folder) else [new, old]
    return [*_numbered(folder), *beside[:1], folder, *beside[1:]]


def _numbered(folder: epath.Path) -> list[epath.Path]:
    entries = folder.iterdir() if folder.exists() else ()
    return sorted((x for x in entries if _NUMBERED.fullmatch(x.name)), key=_number, reverse=True)


def _number(path: epath.Path) -> int:
    return int(path.name.partition(".")[0])


def _is_committed(path: epath.Path) -> bool:
    return path.is_dir() and ocp.step.is_path_finalized(path)


def _is_ours(path: epath.Path) -> bool:
    """Whether `Trainer.save` wrote a checkpoint.

    It reads no array, so it also knows a checkpoint that is half removed.
    """
    try:
        leaves = json.loads((path / _TREE).read_text("utf-8")).get("tree_metadata", {})
    except FileNotFoundError:
        return False
    parts = {leaf["key_metadata"][0]["key"] for leaf in leaves.values()}
    return {"version", "params"} <= parts <= _PARTS


def _remove(path: epath.Path) -> None:
    """Removes Orbax's files, and none that the user has put among them."""
    if _NUMBERED.fullmatch(path.name) and not path.name.isdigit():  # Orbax's temporary folder.
        path.rmtree(missing_ok=True)
        return
    # The marks go last, so that the next save can finish a removal that was cut off.
    marks = [path / name for name in (_STARTED, _TREE) if (path / name).exists()]
    if not marks or os.path.islink(path):
        return
    for entry in [x for x in path.iterdir() if _DATA.fullmatch(x.name)] + marks:
        if entry.is_dir():
            entry.rmtree()
        else:
            entry.unlink()
    if path.exists() and not any(path.iterdir()):
        path.rmdir()
