import random
import re

import pytest

from snugfit.errors import InputError
from snugfit.planner import graph_file
from snugfit.planner.schedule_file import schedule_text
from snugfit.planner.search import plan
from tests.planner.files import GRAPH, follow


def solved(text):
    problem = graph_file.parse(text, "g")
    found = plan(problem.graph, 10**9 if problem.limit is None else problem.limit, effort=0.01)
    return found, schedule_text(problem, found.schedule)


def random_file(rng):
    names, lines = rng.sample(range(1000), rng.randint(1, 25)), []
    for place, name in enumerate(names):
        sources = rng.choices(names[:place], k=rng.randint(0, 3)) if place else []
        weights = f"cpu {rng.randint(0, 9)} mem {rng.randint(0, 9)}"
        kind = rng.choice(["", "effectful", "pointer", "pointer", weights, weights, weights])
        deps = " ".join(["deps", *map(str, sources)]) if sources or rng.random() < 0.5 else ""
        lines.append(f"node {name} {deps} {kind} {'target' * (rng.random() < 0.1 or name == names[-1])}")
    rng.shuffle(lines)
    return "\n".join(["p remat2", f"memlimit {rng.randint(0, 30)}", *lines])


def test_a_schedule_is_spelled_out():
    assert ", ".join(solved(GRAPH)[1].splitlines()) == (
        "c 0, c 1, c 2, f 1, c 3, c 4, f 3, f 2, c 1, f 0, c 5, f 4, f 1"
    )


def test_without_a_limit_each_needed_node_runs_once():
    text = GRAPH.replace("memlimit 80\n", "") + "node 9 deps 5 cpu 1000 mem 1000\n"
    assert follow(text, solved(text)[1]) == (90, 184)


@pytest.mark.parametrize("seed", range(150))
def test_the_caller_sees_the_peak_and_cost_that_were_planned(seed):
    text = random_file(random.Random(seed))
    found, schedule = solved(text)
    assert follow(text, schedule) == (found.peak, found.cost)


def test_damaged_files_are_refused_with_a_line_or_solved():
    rng = random.Random(0)
    junk = [
        "node",
        "deps",
        "cpu",
        "mem",
        "target",
        "pointer",
        "p",
        "-1",
        "1.5",
        "٣",
        "²",
        "\0",
        "\x1b[2J",
        "\n",
    ]
    junk += ["9" * 5000, "7", "#", ""]
    refused = 0
    for _ in range(2000):
        words = re.split("( )", random_file(rng))
        for _ in range(rng.randint(1, 3)):
            words[rng.randrange(len(words))] = rng.choice([*junk, rng.choice(words)])
        text = "".join(words)[: rng.choice([None, None, rng.randrange(200)])]
        try:
            problem = graph_file.parse(text, "g")
        except InputError as error:
            refused += 1
            line = int(re.match(r"g, line (\d+): ", str(error))[1])
            assert line <= text.count("\n") + 1 and str(error).isprintable() and len(str(error)) < 300
        else:
            assert schedule_text(problem, list(range(len(problem.graph.ops)))).count("c") >= len(
                problem.nodes
            )
    assert 1000 < refused < 2000


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "line 1: expected 'p remat2'"),
        ("p remat2\nmemlimit 4G\nnode 0", "line 2: expected the limit.*'4G'"),
        ("p remat2\nmemlimit 4\n", "line 2: expected 'node ID"),
        ("p remat2\nnode 0 cpu 1\nnode 1", "line 2: expected 'mem'"),
        ("p remat2\nnode 0 cpu -1 mem 1", "line 2: expected the cost.*'-1'"),
        ("p remat2\r\n\r\nnode 0 target pointer", "line 3: .*'pointer'"),
        ("p remat2\nnode 0\nnode 1 deps 0 7 target", "line 3: node 1 depends on the unknown node 7"),
        ("p remat2\nnode 0\nnode 0", "line 3: node 0 is already defined on line 2"),
        ("p remat2\nnode 0 deps 1 target\nnode 1 deps 2\nnode 2 deps 1", "line 3: node 1 is on a cycle"),
        ("p remat2\nnode 0 target\nnode 1 deps 1", "line 3: node 1 is on a cycle"),
    ],
)
def test_a_fault_is_named_with_its_line(text, message):
    with pytest.raises(InputError, match=message):
        graph_file.parse(text, "g")


def test_how_a_file_is_saved_does_not_matter(tmp_path):
    path = tmp_path / "gráph 1.remat"
    path.write_bytes(GRAPH.replace(" cpu", "\n\tcpu").replace("\n", " \r\n\r\n").encode("utf-8-sig"))
    assert graph_file.read(path).graph == graph_file.parse(GRAPH, "g").graph


def test_large_graphs_are_refused(tmp_path):
    with (tmp_path / "huge").open("wb") as file:
        file.truncate(graph_file.MOST_BYTES + 1)
    with pytest.raises(InputError, match=r"too large.*32 MiB"):
        graph_file.read(tmp_path / "huge")
    with pytest.raises(InputError, match=r"line 200002: .*200,000 nodes"):
        graph_file.parse("p remat2\n" + "node 0\n" * 200_001, "g")
    owners = "".join(f"node {name}\n" for name in range(2000))
    pointer = f"node 2000 deps {' '.join(map(str, range(2000)))} pointer\n"
    readers = "".join(f"node {name} deps 2000 target\n" for name in range(2001, 4000))
    with pytest.raises(InputError, match="2,000,000 dependencies"):
        graph_file.parse(f"p remat2\n{owners}{pointer}{readers}", "g")
