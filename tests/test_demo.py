"""The demo, on a smaller table, and the files that users give it."""

import functools
import gzip
import math
import re

import jax
import numpy as np
import optax
import pytest

from optim_rules import demo, sparse
from optim_rules.demo import _corpus

TEXT = "Größe der Wörter\nहिन्दी भाषा 中文\n"
WORDS = ["größe", "der", "wörter", "हिन्दी", "भाषा", "中", "文"]


@pytest.mark.quick("exact")
@pytest.mark.parametrize(
    ("options", "path"),
    [([], "by row, exact (closed form)"), (["--lazy"], "lazy")],
    ids=["exact", "lazy"],
)
def test_the_demo_learns(options, path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "BUCKETS", 2**16)
    demo.main(["--steps", "150", "--optimizer", "rmsprop", *options])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", output))
    assert before == pytest.approx(math.log(6) + 5 * math.log(1.2), abs=0.001)
    assert after < before - 0.01
    assert all(
        part in output
        for part in (
            "Device:",
            "Path:",
            path,
            "step   150/150",
            "neighbours",
            "dense Optax",
        )
    )


def test_its_step_runs_on_the_kernels(standard_promotion):
    tx = optax.rmsprop(**demo.OPTIMIZERS["rmsprop"])
    params = {
        name: jax.ShapeDtypeStruct((rows, demo.WIDTH), np.float32)
        for name, rows in dict(subwords=demo.BUCKETS, contexts=3_000).items()
    }
    batch = _corpus.Batch(np.zeros((512, 16), np.int32), np.zeros((512, 6), np.int32))
    step = sparse.jit(functools.partial(demo.dense_step, tx))
    lowered = step.lower((params, jax.eval_shape(tx.init, params)), batch)
    assert "optim_rules_step_rows" in lowered.compile().as_text()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (TEXT.encode(), "utf-8"),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig"), "utf-8"),
        (TEXT.replace("ö", "o\u0308").encode("utf-16"), "utf-16"),
        (gzip.compress(TEXT.encode("utf-8-sig"), mtime=0), "utf-8"),
    ],
    ids=["plain", "windows", "utf-16", "gzip"],
)
def test_forms_of_one_text(data, encoding, tmp_path):
    (tmp_path / "text").write_bytes(data)
    assert _corpus.split_words(_corpus.read_text(tmp_path / "text", encoding)) == WORDS


def test_a_stray_byte_is_reported_and_passed_over(tmp_path):
    (tmp_path / "text").write_bytes(TEXT.encode() + b"\x92")
    with pytest.warns(UserWarning, match="1 characters that are not utf-8; check --encoding"):
        assert _corpus.split_words(_corpus.read_text(tmp_path / "text")) == WORDS


def test_a_word_in_another_encoding_is_refused(tmp_path):
    (tmp_path / "text").write_bytes("a naïve reader".encode("cp1252"))
    with pytest.raises(ValueError, match="name its --encoding"):
        _corpus.read_text(tmp_path / "text")


def test_an_unknown_encoding_gets_one_line():
    with pytest.raises(SystemExit, match="unknown encoding: utf-9"):
        demo.main(["--text", __file__, "--encoding", "utf-9"])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "it has 0 words"),
        (b"1 2 3 go " * 200, "10 of them different"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "ended before"),
        (TEXT.encode("utf-16"), "--encoding"),
        ("plain words".encode("utf-16-le"), "--encoding"),
        (TEXT.encode("utf-32-be"), "--encoding"),
    ],
    ids=["missing", "empty", "one word", "cut short", "utf-16", "no mark", "utf-32"],
)
def test_unusable_files_get_one_line(data, message, tmp_path):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=f"^Cannot use .*text: .*{message}.*$"):
        demo.main(["--text", str(tmp_path / "text")])
