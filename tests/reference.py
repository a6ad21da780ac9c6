"""The API reference, from the docstrings. As a script, this writes docs/api.md."""

import inspect
import re
import textwrap
from pathlib import Path

import optim_rules as rules

PAGE = Path(__file__).parents[1] / "docs/api.md"
INTRODUCTION = """# API

The public names are those on this page, which `python tests/reference.py` writes from their
docstrings. The examples assume that the name itself has been imported, and:

```python
import jax
import jax.numpy as jnp
import optax

import optim_rules as rules
from optim_rules import dialects, sparse
from optim_rules.sparse import RowSparse
```

A numeric hyperparameter takes a float, an array of size 1, a tracer, or a schedule: a function of
the step count, from 0. One outside its range raises. In formulas, `t` counts from 1.
"""


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    plain = [p.replace(annotation=p.empty) for p in parameters if p.name != "self"]
    text = f"{name}{inspect.Signature(plain)}"
    return textwrap.fill(text, 96, subsequent_indent="    ", break_on_hyphens=False)


def prose(thing):
    """A docstring as Markdown: its sections become lists and example blocks."""
    text, *sections = re.split(r"^(\w+):\n", inspect.getdoc(thing), flags=re.M)
    parts = [text.strip()]
    for title, body in zip(sections[::2], map(textwrap.dedent, sections[1::2])):
        if title == "Examples":
            parts += [f"```pycon\n{body.strip()}\n```"]
        elif title == "Returns":
            parts += [f"Returns: {body.strip()}"]
        else:
            entries = re.sub(r"\n +", "\n  ", body.strip())
            parts += [re.sub(r"^([*\w, ]+):", r"- `\1`:", entries, flags=re.M)]
    return "\n\n".join(parts)


def entries(prefix, name, thing, level="###"):
    yield f"{level} {prefix}{name}"
    if name not in ("RowSparse", "Run"):  # They come from from_rows and the Trainer.
        yield f"```text\n{signature(name, thing)}\n```"
    yield prose(thing)
    for key in vars(thing) if inspect.isclass(thing) else ():
        member = getattr(thing, key, None)
        if not key.startswith("_") and inspect.isroutine(member) and member.__doc__:
            yield from entries(f"{name}.", key, member, "####")


def render():
    modules = {"optim_rules": rules, "sparse": rules.sparse, "checkpoints": rules.checkpoints}
    modules |= {f"dialects.{x}": getattr(rules.dialects, x) for x in rules.dialects.__all__}
    links = ", ".join(f"[`{title}`](#{title.replace('.', '')})" for title in modules)
    parts = [INTRODUCTION.strip(), textwrap.fill(f"Modules: {links}.", 100)]
    for title, module in modules.items():
        parts += [f"## {title}", inspect.getdoc(module)]
        prefix = "" if module is rules else f"{title.rpartition('.')[2]}."
        for name in module.__all__:
            if callable(thing := getattr(module, name)):
                parts += entries(prefix, name, thing)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), "utf-8")
