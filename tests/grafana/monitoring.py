"""Reads the files in grafana/, and puts their queries to a real Prometheus.

A part named NAME has dashboards/NAME.json, rules/NAME.yml and rule-tests/NAME.yml.
test_files.py checks every part that it finds. For the live checks, start the part's server and
call `check_metrics`, then `check_dashboard` and `check_rules` inside `prometheus_scraping`.
"""

import json
import re
import subprocess
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import urlencode, urlsplit

from tests.support import free_port, program
from tests.support.server import wait_for

ROOT = Path(__file__).parents[2]
GRAFANA = ROOT / "grafana"


def promtool(*arguments, input=None):
    command = [program("promtool"), *arguments]
    result = subprocess.run(command, input=input, capture_output=True, timeout=60)
    assert result.returncode == 0, (result.stdout + result.stderr).decode()


def dashboard(name):
    return json.loads((GRAFANA / "dashboards" / f"{name}.json").read_text())


def panels(name):
    """All but the rows, including those folded into one."""
    top = dashboard(name)["panels"]
    every = top + [panel for row in top for panel in row.get("panels", [])]
    return [panel for panel in every if panel["type"] != "row"]


def alerts(name):
    """The text of each alert rule, by its name."""
    text = (GRAFANA / "rules" / f"{name}.yml").read_text()
    return dict(re.findall(r"- alert: (\w+)(.*?)(?=- alert:|- record:|\Z)", text, re.DOTALL))


class Prometheus:
    def __init__(self, port):
        self._port = port

    def api(self, route, **parameters):
        with closing(HTTPConnection("127.0.0.1", self._port, timeout=10)) as connection:
            connection.request("GET", f"/api/v1/{route}?{urlencode(parameters)}")
            reply = json.load(connection.getresponse())
        assert reply["status"] == "success", (parameters, reply)
        return reply["data"]

    def values(self, query):
        return [float(each["value"][1]) for each in self.api("query", query=query)["result"]]

    def has_scraped(self, times):
        with suppress(ConnectionError, json.JSONDecodeError):
            return bool(self.values(f"sum_over_time(up[1m]) >= {times}"))
        return False


@contextmanager
def prometheus_scraping(url, name, folder):
    """Runs the part's rules over `url`/metrics, as job NAME. Yields once there are rates."""
    config = {
        "global": {"scrape_interval": "250ms", "evaluation_interval": "250ms"},
        "rule_files": [str(GRAFANA / "rules" / f"{name}.yml")],
        "scrape_configs": [
            {"job_name": name, "static_configs": [{"targets": [urlsplit(url).netloc]}]}
        ],
    }
    with running_prometheus(json.dumps(config), folder, free_port()) as prometheus:
        wait_for(lambda: prometheus.has_scraped(2), "Prometheus to scrape twice")
        yield prometheus


@contextmanager
def running_prometheus(config, folder, port, *flags):
    folder.mkdir(exist_ok=True)
    (folder / "prometheus.yml").write_text(config)
    command = [
        program("prometheus"),
        f"--config.file={folder / 'prometheus.yml'}",
        f"--storage.tsdb.path={folder / 'series'}",
        f"--web.listen-address=127.0.0.1:{port}",
        "--log.level=warn",
    ]
    with subprocess.Popen([*command, *flags]) as process:
        try:
            yield Prometheus(port)
        finally:
            process.kill()


def check_metrics(exposition):
    promtool("check", "metrics", input=exposition)


def check_dashboard(prometheus, name):
    """Every query, with all instances chosen, gives a number. NaN is none: Grafana draws a gap."""
    for variable in dashboard(name)["templating"]["list"]:
        if variable["type"] == "query":
            query = _filled_in(variable["definition"])
            series, label = re.fullmatch(r"label_values\((.+), *(\w+)\)", query).groups()
            assert prometheus.api(f"label/{label}/values", **{"match[]": series}), query

    for panel in panels(name):
        for target in panel["targets"]:
            query = _filled_in(target["expr"])
            _check_names(prometheus, query)
            wait_for(
                lambda query=query: any(value == value for value in prometheus.values(query)),
                f"data for {panel['title']}: {query}",
                timeout_seconds=10,
            )


def check_rules(prometheus):
    """Every rule evaluates, over metrics that really exist: promtool's tests invent their own."""

    def evaluated():
        rules = [rule for group in prometheus.api("rules")["groups"] for rule in group["rules"]]
        return all(rule["health"] != "unknown" for rule in rules) and rules

    for rule in wait_for(evaluated, "every rule to be evaluated"):
        assert rule["health"] == "ok", rule
        _check_names(prometheus, rule["query"])


def _check_names(prometheus, query):
    scraped = set(prometheus.api("label/__name__/values"))
    named = set(re.findall(r"\b(?:reservoir|ars)_\w+", query))
    assert named <= scraped, f"{query} names {named - scraped}"


def _filled_in(query):
    query = re.sub(r"\$__(rate_interval|interval|range)", "1m", query)
    return re.sub(r"\$\w+|\$\{\w+\}", ".*", query)
