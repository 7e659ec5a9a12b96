"""Finds the paths of what a report mentions. Inodes do not know their names, so it takes scans."""

from emberfs.admin.cluster import Cluster
from emberfs.admin.report import Report
from emberfs.proto.meta_pb2 import ScanRequest

ROOT = 1
MAX_NAMES = 8
"""Of a file with many hard links."""

_Names = dict[int, list[tuple[int, bytes]]]
"""By inode: directory and name."""


async def add_paths(cluster: Cluster, report: Report) -> None:
    names = await _names_of(cluster, {f.inode for f in report.findings if not f.entry} - {0})
    entries = [[f.entry] if f.entry else names.get(f.inode, []) for f in report.findings]
    ancestors: set[int] = set()
    generation = {directory for each in entries for directory, _ in each}
    while generation := generation - ancestors - {0, ROOT}:
        ancestors |= generation
        generation = {f.parent for f in (await cluster.examine(sorted(generation))).values()}
    directories = await _names_of(cluster, ancestors)
    for finding, each in zip(report.findings, entries, strict=True):
        finding.paths = [_path(directories, *entry) for entry in each]
        if finding.inode == ROOT and not each:
            finding.paths = [b"/"]


async def _names_of(cluster: Cluster, numbers: set[int]) -> _Names:
    names: _Names = {}
    if numbers:
        async for page in cluster.scan(ScanRequest.ENTRIES, check=False):
            for entry in page.entries:
                if entry.id in numbers and len(names.setdefault(entry.id, [])) < MAX_NAMES:
                    names[entry.id].append((entry.directory, entry.name))
    return names


def _path(directories: _Names, directory: int, name: bytes) -> bytes:
    """One that does not lead to the root starts with the last inode that it does lead to."""
    parts, passed = [name], set()
    while directory != ROOT and directory in directories and directory not in passed:
        passed.add(directory)
        directory, name = directories[directory][0]
        parts.append(name)
    parts.append(b"" if directory == ROOT else b"(inode %d)" % directory)
    return b"/".join(reversed(parts))
