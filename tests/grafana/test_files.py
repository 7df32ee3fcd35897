"""What holds for every dashboard and rule file in grafana/."""

import re
from itertools import product

import pytest

from tests.grafana.monitoring import GRAFANA, ROOT, alerts, dashboard, panels, promtool

each_dashboard = pytest.mark.parametrize(
    "name", sorted(path.stem for path in GRAFANA.glob("dashboards/*.json"))
)
each_rule_file = pytest.mark.parametrize(
    "name", sorted(path.stem for path in GRAFANA.glob("rules/*.yml"))
)


def test_the_sample_configuration_and_its_rules_are_valid():
    promtool("check", "config", GRAFANA / "prometheus.yml")


@each_rule_file
def test_every_alert_fires_when_it_should_and_only_then(name):
    tests = GRAFANA / "rule-tests" / f"{name}.yml"
    promtool("test", "rules", tests)
    assert set(re.findall(r"alertname: (\w+)", tests.read_text())) == alerts(name).keys()


@each_rule_file
def test_every_alert_links_to_its_own_runbook_entry(name):
    assert alerts(name)
    for alert, rule in alerts(name).items():
        page, anchor = re.search(r"runbook_url: \"?([^#\s]+)#([\w-]+)", rule).groups()
        assert anchor == alert.lower()
        assert re.search(rf"^#+ {alert}$", (ROOT / page).read_text(), re.MULTILINE), alert


@each_dashboard
def test_a_dashboard_can_be_provisioned_as_it_is(name):
    board = dashboard(name)
    assert board["uid"] and "__inputs" not in board
    variables = {variable["name"]: variable["type"] for variable in board["templating"]["list"]}
    assert variables["datasource"] == "datasource"
    for panel in panels(name):
        assert panel["datasource"]["uid"] == "${datasource}", panel["title"]
        for target in panel["targets"]:
            assert set(re.findall(r"\$\{?([a-z]\w*)", target["expr"])) <= variables.keys()
            windows = re.findall(r"\brate\([^[]*\[([^]]*)\]", target["expr"])
            assert set(windows) <= {"$__rate_interval"}, panel["title"]


@each_dashboard
def test_every_panel_has_a_unit_a_description_and_a_place_of_its_own(name):
    cells = []
    for panel in panels(name):
        assert panel["description"] and panel["fieldConfig"]["defaults"]["unit"], panel["title"]
        x, y, width, height = (panel["gridPos"][key] for key in "xywh")
        assert x + width <= 24
        cells += product(range(x, x + width), range(y, y + height))
    assert len(cells) == len(set(cells))
    assert len({panel["id"] for panel in panels(name)}) == len(panels(name))
