"""Short runs of the seeded testers. Each module's first line is the command for a long one."""

from tests.fuse.random_data import RandomData
from tests.fuse.random_names import RandomNames


def test_random_writes_truncates_holes_and_mappings_match_a_local_file(cluster, a, b, tmp_path):
    RandomData(cluster, (a, b), tmp_path, 1).run(800)


def test_random_namespace_calls_match_a_local_directory(cluster, a, b, tmp_path):
    RandomNames(cluster, (a, b), tmp_path, 1).run(1000)
