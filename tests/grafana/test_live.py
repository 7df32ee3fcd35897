from tests.ars.harness import BY
from tests.ars.serving import ArsServer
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
            env={"RESERVOIR_STREAMS__LOGS__SENDER": "none"},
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


def test_prometheus_answers_every_query_about_a_live_ars_server(tmp_path):
    flags = ("--alarm-interval", "100ms", "--resident-rows", 5)
    with (
        ArsServer(tmp_path / "data", tmp_path / "objects", *flags) as server,
        prometheus_scraping(server.url, "ars", tmp_path) as prometheus,
    ):
        for number in range(10):
            assert server.call("ars_log_append", type="n", data=number, provenance=BY).status == 200
        assert server.call("ars_log_read").status == 200
        assert server.call("board_get").status == 400

        check_metrics(server.get("/metrics").body)
        wait_for(lambda: prometheus.values("ars_mirror_watermark >= 10"), "the watermark")
        check_dashboard(prometheus, "ars")
        check_rules(prometheus)
