"""What `simd ps` and `simd top` print, without a daemon."""

import io

from rich.console import Console

from simd.cli.tables import instances_by_trainer

ADA = {"id": "aaaa0000", "user": "ada", "host": "lab", "program": "ppo.py", "pid": 41}
CRASH = {"reason": "crashed", "signal": "SIGSEGV"}


def instance(number, **fields):
    figures = {"ram_bytes": 10**8, "vram_bytes": None, "gpu": None, "cpu_percent": 5, "steps_per_second": 10}
    facts = {"id": f"{number:08x}", "env": "Ant-v5", "state": "attached", "generation": 1, "pid": 1000 + number}
    return {
        **figures,
        **facts,
        "steps": 0,
        "created": 0,
        "age_seconds": 61,
        "last_exit": None,
        "last_fault": None,
        "envs_in_process": 1,
        "batch_size": None,
        "trainer": ADA,
        **fields,
    }


def lines(instances, most_of_each=None):
    console = Console(file=io.StringIO(), width=200)
    console.print(instances_by_trainer(instances, most_of_each))
    return console.file.getvalue().splitlines()


def test_each_trainer_has_its_totals_and_a_shared_process_counts_once():
    shared = [instance(number, pid=7, envs_in_process=4, vram_bytes=10**6) for number in range(4)]
    _, ada, first, *_, operator, last = lines([shared[0], instance(9, trainer={"id": "operator"}), *shared[1:]])
    assert (
        ada == "trainer aaaa0000 (ppo.py, ada@lab, pid 41): 4 instances in 1 process, RAM 400 MB, VRAM 4 MB, 40 steps/s"
    )
    assert operator == "operator: 1 instance, RAM 100 MB, VRAM unknown, 10 steps/s"
    assert "7 (1/4)" in first and "(1/" not in last
    assert last.endswith("1m")


def test_ended_instances_are_counted_apart():
    heading = lines([instance(0), instance(1), instance(2, state="stopped", pid=None)])[1]
    assert ": 2 instances, 1 ended, RAM 200 MB" in heading


def test_a_thousand_instances_fit_a_screen_and_the_one_that_crashed_is_on_it():
    instances = [instance(number) for number in range(1024)]
    instances[900].update(last_fault=CRASH, last_exit={"reason": "recycled", "signal": None})
    shown = lines(instances, 16)
    assert len(shown) == 19 and "1,024 instances, RAM 102 GB" in shown[1]
    assert shown[2].startswith("00000384") and shown[2].endswith("crashed SIGSEGV, then recycled")
    assert shown[-1].startswith("and 1,008 more")
    assert len(lines(instances)) == 1026
