"""Run Debian's perftest programs and read their result lines."""
import re
from collections.abc import Sequence

from launch import LIMIT_S, Failed, run_on_two_hosts, run_pair

# Columns of a result line. Latency and bandwidth tests share the first.
BYTES = 0
TYPICAL_US = 4
AVERAGE_BANDWIDTH = 3
MESSAGE_MOPS = 4


def results(launcher: Sequence[str], test: str, limit_s: float = LIMIT_S) -> list[list[float]]:
    """Run a test, such as "ib_send_lat -s 8", and return the client's line for each size."""
    # Without -F, perftest complains when cores run at different frequencies.
    _, client = run_pair([*launcher, *test.split(), "-F"], limit_s)
    return parse(test, client)


def parse(test: str, client: str) -> list[list[float]]:
    # On a busy machine its clock calibration complains, in the middle of a result line.
    client = re.sub(r"Correlation coefficient.*\n", "", client)
    lines = re.findall(r"^ *\d+ +\d+ .*", client, re.MULTILINE)
    if not lines:
        raise Failed(f"{test} printed no result:\n{client}")
    return [[float(field) for field in line.split()] for line in lines]


def figure(launcher: Sequence[str], test: str, column: int) -> float:
    return results(launcher, test)[-1][column]


def figure_between_hosts(launcher: Sequence[str], test: str, column: int) -> float:
    command = [*launcher, *test.split(), "-F"]
    return parse(test, run_on_two_hosts(command, command))[-1][column]
