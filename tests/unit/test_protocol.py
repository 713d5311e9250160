"""The requests and events that pass between imgtool and the imgprobe that it starts."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from helpers import run
from imgprobe.audit.run import ImageConfig
from imgprobe.declarations import Declarations
from imgprobe.errors import BadInput, MachineLacks, ToolError
from imgprobe.findings import Finding
from imgprobe.harness import protocol
from imgprobe.harness.verification import Request
from imgprobe.report.progress import Lines, Watcher
from imgprobe.stored_commands import StoredCommand


def read(text, watcher=None):
    reader = protocol.EventReader(watcher or Watcher())
    for line in text.splitlines():
        reader.receive(line)
    return reader


@pytest.mark.parametrize(
    "sent",
    [
        Request(),
        Request(
            ("/v",), "9.0", commands=(StoredCommand("a", ("b",), True, {"C": "é"}),), declarations=Declarations(("d",))
        ),
        protocol.AuditRequest("9.0", ImageConfig("train", {"PATH": "/bin"}, ["sh"]), "580"),
        protocol.PatchRequest("10.3", "auto", "/spare"),
    ],
)
def test_a_request_arrives_unchanged(sent):
    assert protocol.decode_request(protocol.encode_request(sent)) == sent


@given(st.text(st.sampled_from("a ;\n\r\0█é"), min_size=1), st.integers(1, 400))
def test_a_log_arrives_unchanged_in_lines_that_srun_does_not_cut(text, repeats):
    watcher, logs = Watcher(), []
    watcher.log = lambda name, part: logs.append((name, part))
    lines = protocol.event_lines("log", name="te-v.log", text=text * repeats)
    assert all(len(line.encode()) < 1000 for line in lines)
    read("\n".join(lines + protocol.event_lines("log", name="../v.log", text=text)), watcher)
    assert logs == [("te-v.log", text * repeats)]


def test_a_report_is_found_among_other_output_but_not_with_a_line_missing(capsys):
    found = [Finding("te.run", "pass", None, "read", "/v", "é" * 900)]
    protocol.EventWriter().report(found)
    lines = capsys.readouterr().out.splitlines()
    assert read("a hook with no newline" + '\n{\n  "schema": 1\n0: '.join(lines) + "\nepilogue ]\n}").result() == found
    assert read("\n".join([lines[0], *lines[2:]])).result() is None


@pytest.mark.parametrize("kind", [BadInput, MachineLacks, ToolError])
def test_an_error_keeps_its_kind_and_all_its_lines(kind, capsys):
    protocol.EventWriter().error(kind("First.\nSecond.", "Do this."))
    with pytest.raises(ToolError) as raised:
        read(capsys.readouterr().err).result()
    assert (type(raised.value), raised.value.cause, raised.value.next_step) == (kind, "First.\nSecond.", "Do this.")


def test_the_responder_sends_progress_and_a_report_or_else_an_error(tmp_path):
    def ask(request):
        done = run(sys.executable, "-m", "imgprobe.harness.responder", protocol.encode_request(request))
        return read(done.stderr + done.stdout, Lines(shown.append)).result()

    shown = []
    found = ask(Request(arch="9.0", probes=("commands",), commands=(StoredCommand("no", ("false",), False, {}),)))
    assert [(f.status, f.level) for f in found if f.id == "commands.no"] == [("fail", "ran-on-cpu")]
    assert [line.split()[:2] for line in shown] == [["fail", "commands.no"]]
    with pytest.raises(BadInput, match="does not exist"):
        ask(Request((str(tmp_path / "absent"),), "9.0"))
