"""The demo, on a smaller table, and the files that users give it."""

import gzip
import math
import re

import pytest

from optim_rules import demo
from optim_rules.demo import _corpus

TEXT = "Größe der Wörter\nहिन्दी भाषा 中文\n"


def test_the_demo_learns(monkeypatch, capsys):
    monkeypatch.setattr(demo, "BUCKETS", 2**14)
    demo.main(["--steps", "150", "--optimizer", "rmsprop"])
    output = capsys.readouterr().out
    before, after = map(float, re.findall(r"Held-out loss \w+: (\S+)", output))
    assert before == pytest.approx(math.log(6) + 5 * math.log(1.2), abs=0.001)
    assert after < before - 0.01
    assert all(
        part in output
        for part in (
            "Device:",
            "Path:",
            "exact (closed form)",
            "step   150/150",
            "neighbours",
            "dense Optax",
        )
    )


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode(),
        TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
        TEXT.replace("ö", "o\u0308").encode("utf-16"),
        TEXT.encode("utf-16-le"),
        gzip.compress(TEXT.encode("utf-8-sig"), mtime=0),
        TEXT.encode() + b"\x92" + b" " * 10**6,
    ],
    ids=["plain", "windows", "utf-16", "no mark", "gzip", "stray byte"],
)
def test_forms_of_one_text(data, tmp_path):
    (tmp_path / "text").write_bytes(data)
    words = _corpus.split_words(_corpus.read_text(tmp_path / "text"))
    assert words == ["größe", "der", "wörter", "हिन्दी", "भाषा", "中", "文"]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (None, "No such file"),
        (b"", "it has 0 words"),
        (b"1 2 3 go " * 200, "10 of them different"),
        (gzip.compress(TEXT.encode(), mtime=0)[:-9], "ended before"),
    ],
    ids=["missing", "empty", "one word", "cut short"],
)
def test_unusable_files_get_one_line(data, message, tmp_path):
    if data is not None:
        (tmp_path / "text").write_bytes(data)
    with pytest.raises(SystemExit, match=f"^Cannot use .*text: .*{message}.*$"):
        demo.main(["--text", str(tmp_path / "text")])
