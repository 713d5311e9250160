"""Markdown and JUnit XML, read back by real parsers."""

from xml.etree import ElementTree

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from imgprobe.findings import Finding
from imgprobe.report import formats, summary

IMAGE = {"image": "team/train:v1", "digests": ["sha256:abc"], "platform": "linux/amd64"}
RUN = {"losses": [5.0, 3.0, None], "step_seconds": [9.0, 0.02, 0.01], "seconds": 9.5, "log": "the log"}
FOUND = [
    Finding("check.image", "pass", None, "read", "team/train:v1", "It is sha256:abc.", None, IMAGE),
    Finding("imports.torch", "pass", None, "ran-on-cpu", "/v", "ok", None, {"version": "2.15.0", "cuda": "13.2"}),
    Finding("triton.matmul", "pass", "10.3", "compiled", "/v", "ok", None, {"ptxas": "/p", "ptxas_version": "13.2"}),
    Finding("triton.run", "skip", "10.3", "read", "/v", "no GPU"),
    Finding("megatron.train", "fail", None, "ran-on-cpu", "/v", "The loss is nan.", "Fix it.", RUN),
]
TEXT = st.text(st.sampled_from("\\`*_[]()<>|&~#$!-+=.:/ \n1a\0\x1b\uffff\ud800\"'"), min_size=1)


def test_markdown_has_the_grid_the_problems_the_runs_and_what_was_tested():
    lines = formats.markdown(FOUND).splitlines()
    assert lines[0] == "## FAILED: 1 fail, 3 pass, 1 skip"
    assert {
        "| triton | pass: compiled |",
        "| megatron | FAIL |",
        "> Remedy: Fix it.",
        "| megatron.train | CPU | 5.00 to NaN | █▁\\! | 20 ms |",
        "| digests | sha256:abc |",
        "| torch in /v | 2.15.0 |",
        "| CUDA of torch in /v | 13.2 |",
        "| assembler for 10.3 in /v | 13.2 at /p |",
    } <= set(lines)
    assert formats.markdown([]) == "## Passed: no findings\n"


def test_junit_has_a_case_for_each_finding():
    root = ElementTree.fromstring(formats.junit(FOUND))
    assert (root.get("tests"), root.get("failures"), root.get("skipped")) == ("5", "1", "1")
    (failed,) = root.findall(".//testcase[failure]")
    assert (failed.get("name"), failed.get("time")) == ("megatron.train /v", "9.500")
    assert failed.findtext("failure") == "The loss is nan.\n\nRemedy: Fix it.\n\nthe log"
    assert root.find(".//property[@name='digests']").get("value") == "sha256:abc"


@given(TEXT)
@example("<img src=x> [a](http://b) ``` 1. x")
@example("1. a")
def test_text_stays_text(text):
    found = [Finding("te.run", "fail", None, "read", "/v", "x" * (not summary.printable(text).strip()) + text, "R")]
    found[0].evidence["log"] = f"a\n{text}"
    message = summary.printable(found[0].message)
    assert ElementTree.fromstring(formats.junit(found)).find(".//failure").get("message") == message.replace(
        "\uffff", ""
    )
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(formats.markdown(found))
    quoted = [token.type for token in tokens].index("blockquote_open")
    assert tokens[quoted + 1].type == "paragraph_open"
    assert [(each.type, each.content) for each in tokens[quoted + 2].children] == [("text", " ".join(message.split()))]
    assert [token.content for token in tokens if token.type == "fence"] == [summary.printable(f"a\n{text}") + "\n"]
