"""The variables that Kubernetes sets for Services, and Docker for linked containers."""


def linked_services(name):
    variables = {}
    for service, protocol, host in [
        (name, "tcp", "10.0.0.11"),
        (f"{name}_METRICS", "udp", "[fd00::b]"),
        (f"{name}_1", "sctp", "10.0.0.12"),
    ]:
        url, port = f"{protocol}://{host}:8470", f"PORT_8470_{protocol.upper()}"
        endings = {
            "SERVICE_HOST": host.strip("[]"),
            "SERVICE_PORT": "8470",
            "SERVICE_PORT_HTTP_ALT": "8470",
            "PORT": url,
            port: url,
            f"{port}_PROTO": protocol,
            f"{port}_PORT": "8470",
            f"{port}_ADDR": host.strip("[]"),
            f"{port}_START": url,
            f"{port}_PORT_END": "8479",
            "NAME": f"/web/{service.lower()}",
            f"ENV_{name}_OPERATE_TOKEN": "another container's",
            "ENV_no_proxy": "",
        }
        variables |= {f"{service}_{ending}": value for ending, value in endings.items()}
    return variables
