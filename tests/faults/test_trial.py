"""Short runs of `python -m tests.faults`."""


def test_every_promise_holds_under_each_kind_of_fault(trials):
    process, directory = trials["sound"]
    output = process.stdout.read()
    assert process.wait() == 0 and output.endswith("passed\n"), output
    assert not list(directory.iterdir())


def test_a_replica_that_skips_its_resync_is_caught(trials):
    process, _ = trials["planted"]
    output = process.stdout.read()
    assert process.wait() == 1 and "\nround /" in output, output
