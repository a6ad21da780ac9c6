"""A folder that holds one checkpoint, written with Orbax."""

import collections
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental.multihost_utils import sync_global_devices

from optim_rules._grad.traced import Leaves
from optim_rules._trainer.contents import shardings
from optim_rules._tree.checks import differences
from optim_rules._tree.paths import LeafPath, Tree, by_path, replace_by_path

VERSION = 3
_PARTS = {"version", "params", "opt_state", "average", "model_state", "nnx_state"}
Folder = str | os.PathLike[str]


class Store:
    """A new checkpoint is written beside the old, and then takes its place. One is always whole."""

    def __init__(self, folder: Folder) -> None:
        try:
            import orbax.checkpoint as ocp
            from etils import epath
        except ImportError as error:
            raise ImportError(
                "save and restore need Orbax, from the `checkpoint` extra."
            ) from error
        self._checkpointer, self._path = ocp.StandardCheckpointer, epath.Path(folder).resolve()
        self._new = self._path.with_name(f"{self._path.name}.optim-rules-new")
        self._old = self._path.with_name(f"{self._path.name}.optim-rules-old")

    def check_writable(self, parts: Mapping[str, Tree]) -> None:
        names = collections.Counter(".".join(path) for path in by_path(parts))
        if twice := [name for name, count in names.items() if count > 1]:
            raise ValueError(
                f"Orbax would save two leaves as {twice[0]!r}. Rename one of their keys."
            )
        if os.fspath(self._path) == os.getcwd():
            raise ValueError("save replaces its folder, so that cannot be the working directory.")
        if self._path.exists() and any(self._path.iterdir()) and not self._tree(self._path):
            raise FileExistsError(
                f"{self._path} holds something other than a checkpoint from trainer.save, which "
                "would replace it. Name a new or an empty folder."
            )

    def write(self, parts: Mapping[str, Tree]) -> None:
        self._swap()  # Completes a save that was cut off.
        with self._checkpointer() as checkpointer:
            # Orbax refuses an array with no elements.
            parts = jax.tree.map(lambda x: x if x.size else None, parts)
            checkpointer.save(self._new, {**parts, "version": VERSION})
        self._swap()

    def saved(self) -> dict[LeafPath, Any]:
        """The shape and dtype of each array."""
        if not self._source().exists():
            raise FileNotFoundError(f"There is no checkpoint at {self._path}.")
        if not (tree := self._tree(self._source())):
            raise ValueError(
                f"{self._path} holds no checkpoint from trainer.save. If Orbax wrote a run's own "
                "tree there, restore that with Orbax, with the result of trainer.init as the "
                "target."
            )
        return by_path(tree | {"version": None})

    def read(self, parts: Mapping[str, Tree]) -> Leaves:
        """The leaves of some parts, whose types say what is expected and where it goes."""
        empty = {k: jnp.zeros(x.shape, x.dtype) for k, x in by_path(parts).items() if not x.size}
        wanted, saved = {k: x for k, x in by_path(parts).items() if x.size}, self.saved()
        for path in wanted.keys() & saved.keys():
            if jnp.issubdtype(wanted[path].dtype, jax.dtypes.prng_key):  # Its bits are saved.
                saved[path] = wanted[path]
        if problems := differences(wanted, saved) or _other_dtypes(wanted, saved):
            raise ValueError(
                f"The checkpoint at {self._path} does not fit these parameters and this Trainer: "
                f"{problems}. To go on under a chain with other slots, restore with the old one, "
                "and then call init(old_trainer.params(run))."
            )
        types = {
            path: jax.ShapeDtypeStruct(saved[path].shape, saved[path].dtype, sharding=sharding)
            for path, sharding in shardings(wanted).items()
        }
        target = replace_by_path(self._tree(self._source()), types) | {"version": 0}
        with self._checkpointer() as checkpointer:
            restored = checkpointer.restore(self._source(), target)
        if (version := restored["version"]) > VERSION:
            raise ValueError(f"{self._path} has format version {version}, from a later release.")
        return by_path(restored) | empty

    def _source(self) -> Any:
        """Orbax gives the new folder its name only once it is whole."""
        return self._new if self._new.exists() else self._path

    def _tree(self, path: Any) -> dict[str, Tree]:
        """The saved tree with types for leaves. It is empty if `write` did not make it."""
        if not (path / "_METADATA").exists():
            return {}
        with self._checkpointer() as checkpointer:
            tree = checkpointer.metadata(path).item_metadata.tree
        is_ours = isinstance(tree, dict) and {"version", "params"} <= tree.keys() <= _PARTS
        return tree if is_ours else {}

    def _swap(self) -> None:
        sync_global_devices("optim_rules: before a checkpoint is replaced")
        if jax.process_index() == 0 and self._new.exists():
            if self._path.exists() and not any(self._path.iterdir()):
                self._path.rmdir()
            elif self._path.exists():
                self._path.rename(self._old)
            self._new.rename(self._path)
        if jax.process_index() == 0 and self._old.exists():
            for entry in self._old.iterdir():  # What the user has put beside the checkpoint.
                if not (self._path / entry.name).exists():
                    entry.rename(self._path / entry.name)
            self._old.rmtree()
        sync_global_devices("optim_rules: after a checkpoint is replaced")


def _other_dtypes(wanted: Leaves, saved: Leaves) -> str:
    """Of the parameters, or any that JAX would narrow. A chain's state may change its own."""

    def differs(path: LeafPath) -> bool:
        own = jax.dtypes.canonicalize_dtype(saved[path].dtype, allow_extended_dtype=True)
        return saved[path].dtype != (wanted[path].dtype if path[0] == "params" else own)

    found = [f"{k!r} is {saved[k].dtype}, not {x.dtype}" for k, x in wanted.items() if differs(k)]
    return "; ".join(found[:6])
