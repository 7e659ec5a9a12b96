"""Scrapes as Prometheus does, with a client and a parser that are not ours."""

import http.client
import re

from prometheus_client.parser import text_string_to_metric_families

from emberfs.address import split_address
from tests.support.cluster import wait_until


def get(address, path, token, context=None):
    host, port = split_address(address)
    if context:
        connection = http.client.HTTPSConnection(host, port, timeout=60, context=context)
    else:
        connection = http.client.HTTPConnection(host, port, timeout=60)
    try:
        connection.request(
            "GET", path, headers={"Authorization": f"Bearer {token}"} if token else {}
        )
        reply = connection.getresponse()
        return reply.status, reply.read().decode()
    finally:
        connection.close()


def get_settled(address, path, token, context=None):
    """Asks again while no manager vouches for the token in time, as on a busy machine."""

    def settled():
        answer = get(address, path, token, context)
        return answer[0] != 503 and answer

    return wait_until(settled, f"{address} answers")


class Scrape:
    def __init__(self, address, token, context=None):
        status, text = get_settled(address, "/metrics", token, context)
        assert status == 200, text
        self.samples = [s for each in text_string_to_metric_families(text) for s in each.samples]

    def matching(self, name, **labels):
        return [s for s in self.samples if s.name == name and labels.items() <= s.labels.items()]

    def sum(self, name, **labels):
        return sum(sample.value for sample in self.matching(name, **labels))


def metrics_address(read_log):
    found = wait_until(lambda: re.search(r'metrics on ([^"]+)"', read_log()), "the mount listens")
    return found[1]
