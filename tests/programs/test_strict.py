"""--strict and --memlock, with the programs of tests/strict and with real stacks."""

import mmap
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import launch
import perftest
from fabric import Fabric

WRONG = launch.BUILD / "tests/strict/wrong"
RIGHT = launch.BUILD / "tests/strict/right"
SOURCE = launch.TOOLS.parent / "tests/strict/wrong.c"
FINDING = re.compile(r"^uroce: pid \d+, (\S+): (error|warning): (.*) \[([\w-]+)\]$", re.MULTILINE)

ERRORS = {
    "send-changed": "send-buffer-changed",
    "write-changed": "send-buffer-changed",
    "dc-changed": "send-buffer-changed",
    "send-unmapped": "send-buffer-unmapped",
    "send-deregistered": "send-buffer-deregistered",
    "read-early": "receive-read-early",
    "read-early-exposed": "receive-read-early",
    "read-then-send": "unfenced-read",
    "read-then-write": "unfenced-read",
    "read-then-invalidate": "unfenced-read",
    "stale-send": "stale-region",
    "stale-receive": "stale-region",
    "stale-target": "stale-region",
    "no-grh": "missing-grh",
}
WARNINGS = {"receive-written": "receive-buffer-written", "small-cq": "small-cq"}


def run(fabric: Fabric, options: list[str], program: Path, case: str) -> tuple[int, str]:
    with launch.started([*fabric.launcher(*options), str(program), case]) as job:
        return job.status(), job.output()


def marked_sites(mark: str) -> list[str]:
    return [f"wrong.c:{number}" for number, line in enumerate(SOURCE.read_text().splitlines(), 1)
            if f"/* [{mark}] */" in line]


def findings(text: str) -> list[tuple[str, str, str, str]]:
    """All but the leaks: most of these programs leave their objects to the exit."""
    return [found for found in FINDING.findall(text) if found[3] != "leak"]


@pytest.mark.parametrize("case", [*ERRORS, *WARNINGS])
def test_a_mistake_is_found_once_at_its_line(fabric: Fabric, carrier: list[str], case: str) -> None:
    assert run(fabric, carrier, WRONG, case) == (0, "")
    status, text = run(fabric, [*carrier, "--strict"], WRONG, case)
    [(site, severity, sentence, kind)] = findings(text)
    assert [site] == marked_sites(case)
    assert (severity, kind) == (
        ("error", ERRORS[case]) if case in ERRORS else ("warning", WARNINGS[case]))
    assert bool(status) == (case in ERRORS), text
    assert all(other in sentence for other in marked_sites(f"{case}, also")), text


@pytest.mark.parametrize("case", ["send-changed", "stale-target"])
def test_an_ordinary_user_finds_it_too(fabric: Fabric, as_ordinary_user: list[str],
                                       case: str) -> None:
    command = [*as_ordinary_user, *fabric.launcher("--strict", "--dca"),
               shutil.copy(WRONG, fabric.folder), case]
    with launch.started(command) as job:
        assert job.status()
        assert [kind for *_, kind in findings(job.output())] == [ERRORS[case]]


@pytest.mark.parametrize("case", ["reuses-buffers", "fences", "device-writes", "shares-buffer",
                                  "deregisters-lazily", "watches-memory", "last-words",
                                  "exposes-inbox", "reads-behind", "advises", "writes-atomically",
                                  "arms-rightly"])
def test_a_right_program_passes(fabric: Fabric, carrier: list[str], case: str) -> None:
    status, text = run(fabric, [*carrier, "--strict"], RIGHT, case)
    assert (status, findings(text)) == (0, []), text


def test_poison_names_its_post_and_goes_again(fabric: Fabric, carrier: list[str]) -> None:
    status, text = run(fabric, [*carrier, "--strict"], RIGHT, "poison-goes")
    assert (status, findings(text)) == (0, []), text
    assert re.search(r"^\[POISON-\w+ not received yet, posted at support\.c:\d+\] \[POISON", text,
                     re.MULTILINE), text


def test_the_seed_says_how_late_work_runs(fabric: Fabric) -> None:
    def polls(*options: str) -> list[str]:
        status, text = run(fabric, list(options), RIGHT, "counts-polls")
        assert status == 0, text
        return re.findall(r"^\d+$", text, re.MULTILINE)

    assert polls() == ["0"] * 16
    # The engine may have the QP at the moment of a poll, which then does nothing.
    columns = list(zip(*(polls("--strict", "--seed=7") for _ in range(5))))
    usual = [max(column, key=column.count) for column in columns]
    assert all(column.count(count) >= 3 for column, count in zip(columns, usual)), columns
    assert "0" not in usual and len(set(usual)) > 3
    assert sum(map(str.__ne__, usual, polls("--strict", "--seed=8"))) > 8


def test_sizes_are_granted_exactly(fabric: Fabric) -> None:
    assert run(fabric, [], RIGHT, "asks-for-five") == (0, "sizes 63 8 64 64 8 64 8\n")
    assert "sizes 5 5 5 5 5 5 5\n" in run(fabric, ["--strict"], RIGHT, "asks-for-five")[1]


def test_an_error_completion_keeps_only_its_defined_fields(fabric: Fabric) -> None:
    assert run(fabric, [], WRONG, "trusts-opcode") == (0, "")
    status, text = run(fabric, ["--strict"], WRONG, "trusts-opcode")
    assert status and "opcode == IBV_WC_RECV" in text


def test_an_infiniband_port_needs_no_grh(fabric: Fabric) -> None:
    status, text = run(fabric, ["--strict", "--link-layer=infiniband"], WRONG, "no-grh")
    assert (status, findings(text)) == (0, []), text


def test_leaks_are_counted_by_site(fabric: Fabric) -> None:
    status, text = run(fabric, ["--strict"], WRONG, "leak")
    leaks = FINDING.findall(text)
    assert status == 0 and len(leaks) == 4, text  # The others are the host's PD and CQs.
    assert (*marked_sites("leak"), "warning",
            "1000 thread domains made here were still there when the device was closed",
            "leak") in leaks
    status, text = run(fabric, ["--strict"], RIGHT, "tidies-up")
    assert (status, FINDING.findall(text)) == (0, []), text


def test_an_event_is_left_unacknowledged(fabric: Fabric) -> None:
    status, text = run(fabric, ["--strict"], WRONG, "unacknowledged")
    [(site, severity, sentence, kind)] = findings(text)
    assert (status, severity, kind) == (0, "warning", "unacknowledged-events")
    assert site.startswith("cases.c:") and sentence.startswith("1 of the events of the CQ")


@pytest.mark.parametrize("case, expected", [("destroy-blocks", "destroy-blocks"),
                                            ("arms-and-waits", "missing-poll"),
                                            ("arms-in-a-loop", "missing-poll")])
def test_a_program_that_hangs_is_told_why(fabric: Fabric, carrier: list[str], tmp_path: Path,
                                          case: str, expected: str) -> None:
    path = tmp_path / "log"
    command = [*fabric.launcher(*carrier, "--strict"), str(WRONG), case]
    with path.open("w") as log, subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as job:
        launch.wait_until(lambda: findings(path.read_text()), "it says why it hangs")
    [(site, _, _, kind)] = findings(path.read_text())
    assert (job.returncode, [site], kind) == (0, marked_sites(case), expected)


FOUR_PAGES_KIB = 4 * mmap.PAGESIZE // 1024


@pytest.mark.parametrize("size", [f"{FOUR_PAGES_KIB}K", f" {FOUR_PAGES_KIB} KiB ",
                                  f"{FOUR_PAGES_KIB / 1024}mb", f"{FOUR_PAGES_KIB * 1024 + 1}"])
def test_memlock_counts_pages_as_linux_does(fabric: Fabric, size: str) -> None:
    assert run(fabric, ["--memlock", size], RIGHT, "pins") == (0, "")


def test_memlock_is_off_by_default_and_explains_itself(fabric: Fabric) -> None:
    for options in [], ["--memlock=unlimited"], ["--memlock=1gb"]:
        assert "errno == ENOMEM" in run(fabric, options, RIGHT, "pins")[1]
    _, text = run(fabric, ["--explain", f"--memlock={FOUR_PAGES_KIB}k"], RIGHT, "pins")
    assert re.search(rf"right\.c:\d+: .*ENOMEM.*--memlock allows {FOUR_PAGES_KIB} KiB", text), text


@pytest.mark.parametrize("size", ["-1", "K", "8 MX", "1.2.3", "99999999999T", "1" * 30])
def test_a_bad_size_is_refused(fabric: Fabric, size: str) -> None:
    status, text = run(fabric, [f"--memlock={size}"], RIGHT, "pins")
    assert status == 2 and f"not '{size}'" in text


@pytest.mark.parametrize("kind", ["rc", "ud", "srq"])
def test_pingpong_passes(fabric: Fabric, carrier: list[str], kind: str) -> None:
    command = f"ibv_{kind}_pingpong -c -n 50 -r 20 -g 0".split()
    for text in launch.run_pair([*fabric.launcher("--strict", *carrier), *command]):
        assert "50 iters in" in text and "invalid data" not in text


@pytest.mark.parametrize("test", ["ib_send_lat", "ib_write_lat -s 1024", "ib_write_bw -b",
                                  "ib_read_bw"])
def test_perftest_passes(fabric: Fabric, test: str) -> None:
    assert perftest.results(fabric.launcher("--strict"), f"{test} -n 20")


@pytest.mark.parametrize("example", ["window", "block_store"])
def test_an_example_passes(fabric: Fabric, carrier: list[str], example: str) -> None:
    text = launch.output([*fabric.launcher("--strict", *carrier),
                          str(launch.BUILD / "examples" / example)])
    assert "client: " in text and findings(text) == []
