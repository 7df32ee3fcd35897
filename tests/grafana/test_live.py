from tests.grafana.monitoring import (
    check_dashboard,
    check_metrics,
    check_rules,
    prometheus_scraping,
)
from tests.support.server import Server, wait_for


def test_prometheus_answers_every_query_about_a_live_server(tmp_path):
    with (
        Server(tmp_path / "downstream.db", "--max-pending-rows", 2) as downstream,
        Server(
            tmp_path / "events.db",
            *("--max-pending-rows", 3, "--forward-to", f"{downstream.url}/v1/events"),
        ) as server,
        prometheus_scraping(server.url, "reservoir", tmp_path) as prometheus,
    ):
        # Two go through, the downstream fills, and then so does this one.
        for number in range(5):
            wait_for(lambda n=number: server.post("/v1/events", n).status == 202, "room")
        assert server.post("/v1/events", 5).status == 503

        check_metrics(server.get("/metrics").body)
        check_dashboard(prometheus, "reservoir")
        check_rules(prometheus)
        refusing = 'ALERTS{alertname="ReservoirRefusing", reason="pending_rows"}'
        wait_for(lambda: prometheus.values(refusing), "the alert to be pending")
        wait_for(lambda: prometheus.values("reservoir_pending_rows") == [3], "the backlog")
