"""Writing a run's parts to a folder with Orbax, and reading them back."""

import collections
import contextlib
import os
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import sync_global_devices

from optim_rules._interrupts import uninterrupted
from optim_rules._trainer.contents import shardings
from optim_rules._tree.checks import differences
from optim_rules._tree.paths import LeafPath, Leaves, Tree, by_path, replace_by_path

if TYPE_CHECKING:
    from etils.epath import Path
    from orbax.checkpoint import StandardCheckpointer

VERSION = 3
Folder = str | os.PathLike[str]
T = TypeVar("T")


class Saved:
    """One checkpoint.

    Attributes:
        types: the shape and dtype of each array.
    """

    def __init__(self, checkpointer: "StandardCheckpointer", path: "Path") -> None:
        self._checkpointer = checkpointer
        self._path = path
        metadata = checkpointer.metadata(path).item_metadata
        if metadata is None:
            raise ValueError(f"The checkpoint at {path} is damaged: Orbax cannot read its arrays.")
        self._tree = metadata.tree
        self.types: Leaves = by_path(self._tree | {"version": None})

    def read(self, parts: Mapping[str, Tree]) -> Leaves:
        """The leaves of some parts, whose types say what is expected and where it goes."""
        empty = {k: jnp.zeros(x.shape, x.dtype) for k, x in by_path(parts).items() if not x.size}
        wanted = {k: x for k, x in by_path(parts).items() if x.size}
        saved = dict(self.types)
        for path in wanted.keys() & saved.keys():
            if jnp.issubdtype(wanted[path].dtype, jax.dtypes.prng_key):  # Its bits are saved.
                saved[path] = wanted[path]
        self._check_fit(wanted, saved)
        types = {
            path: jax.ShapeDtypeStruct(saved[path].shape, saved[path].dtype, sharding=sharding)
            for path, sharding in shardings(wanted).items()
        }
        target = replace_by_path(self._tree, types) | {"version": 0}
        restored = self._checkpointer.restore(self._path, target)
        version = restored["version"]
        if version > VERSION:
            raise ValueError(f"{self._path} has format version {version}, from a later release.")
        return by_path(restored) | empty

    def _check_fit(self, wanted: Leaves, saved: Leaves) -> None:
        expected, given = (
            {k: x for k, x in leaves.items() if k[0] not in ("opt_state", "average", "rounding")}
            for leaves in (wanted, saved)
        )
        problems = differences(expected, given) or _other_dtypes(expected, given)
        if problems:
            raise ValueError(
                f"The checkpoint at {self._path} does not fit this model. In the checkpoint, "
                f"{problems}. Restore it with the saved shapes and dtypes, and then change them."
            )
        problems = differences(wanted, saved) or _other_dtypes(wanted, saved)
        if problems:
            raise ValueError(
                f"The checkpoint at {self._path} does not fit this Trainer. In the checkpoint, "
                f"{problems}. To go on under a chain with other slots, restore with the old one, "
                "and then call init(old_trainer.params(run))."
            )


class Store:
    """A folder or URL. Its checkpoint is removed only once a newer one has been committed."""

    def __init__(self, folder: Folder) -> None:
        try:
            import orbax.checkpoint as ocp

            from optim_rules._trainer import folders
        except ImportError as error:
            raise ImportError(
                "save and restore need Orbax, from the `checkpoint` extra."
            ) from error
        self._checkpointer = ocp.StandardCheckpointer
        self._folders = folders
        self._path = folders.as_path(folder)

    def check_writable(self, parts: Mapping[str, Tree]) -> None:
        names = collections.Counter(".".join(path) for path in by_path(parts))
        twice = [name for name, count in names.items() if count > 1]
        if twice:
            raise ValueError(
                f"Orbax would save two leaves as {twice[0]!r}. Rename one of their keys."
            )
        others = self._folders.foreign(self._path)
        if others:
            raise FileExistsError(
                f"{others[0]} holds something other than a checkpoint from trainer.save. Name "
                "another folder."
            )

    def write(self, parts: Mapping[str, Tree]) -> None:
        # Orbax refuses an array with no elements.
        parts = jax.tree.map(lambda x: x if x.size else None, parts)
        # Orbax's threads would go on after an interrupt, and read a run that the user then donates.
        with uninterrupted():
            place = self._folders.next_place(self._path)
            sync_global_devices("optim_rules: all have chosen a checkpoint's number")
            try:
                with self._checkpointer() as checkpointer:
                    checkpointer.save(place, {**parts, "version": VERSION})
            except Exception as error:
                with contextlib.suppress(OSError):
                    self._folders.remove_unfinished(place)
                raise OSError(
                    f"The checkpoint could not be written to {self._path}: {error}. Any earlier "
                    "one there is whole. Go on with `run = trainer.last_run`, and save again."
                ) from error
            if jax.process_index() == 0:
                with contextlib.suppress(OSError):  # The next save removes what is left.
                    self._folders.remove_older(place)
            sync_global_devices("optim_rules: a checkpoint is written")

    def with_newest(self, function: Callable[[Saved], T]) -> T:
        """Calls it on the newest checkpoint, and again if another process has replaced that."""
        while True:
            place = self._folders.next_place(self._path)
            paths = self._folders.newest_first(self._path)
            try:
                with self._checkpointer() as checkpointer:
                    return function(self._newest(checkpointer, paths))
            except Exception:
                is_same = self._folders.newest_first(self._path)[:1] == paths[:1]
                if is_same and self._folders.next_place(self._path) == place:
                    raise

    def _newest(self, checkpointer: "StandardCheckpointer", paths: list["Path"]) -> Saved:
        if not paths and self._folders.foreign(self._path):
            raise ValueError(
                f"{self._path} holds no checkpoint from trainer.save. If Orbax wrote a run's own "
                "tree there, restore that with Orbax, with the result of trainer.init as the "
                "target."
            )
        if not paths:
            raise FileNotFoundError(f"There is no checkpoint at {self._path}.")
        # Format 3 could give this name to a folder that an interrupted writer had damaged.
        if paths[0].name.endswith(".optim-rules-new") and len(paths) > 1:
            with contextlib.suppress(OSError, ValueError):
                return Saved(checkpointer, paths[0])
            return Saved(checkpointer, paths[1])
        return Saved(checkpointer, paths[0])


def _other_dtypes(wanted: Leaves, saved: Leaves) -> str:
    """The saved leaves whose dtypes do not fit, in words.

    Of the parameters, or any that JAX would narrow. A chain's state may change its own.
    """

    def differs(path: LeafPath) -> bool:
        own = jax.dtypes.canonicalize_dtype(saved[path].dtype, allow_extended_dtype=True)
        return saved[path].dtype != (wanted[path].dtype if path[0] == "params" else own)

    found = [f"{k!r} is {saved[k].dtype}, not {x.dtype}" for k, x in wanted.items() if differs(k)]
    return "; ".join(found[:6])
