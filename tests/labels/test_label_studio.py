"""A round trip through a real Label Studio. Opt in by setting LABEL_STUDIO to its program."""

import json
import os
from pathlib import Path

import httpx
import pytest
from samples import rows
from servers import free_ports, serving

from tau_probe import merge_labels, select


@pytest.mark.skipif("LABEL_STUDIO" not in os.environ, reason="opt-in: see docs/development.md")
def test_round_trip(probe, data):
    picks = select(data.pool, 4, probe=probe, out="batch", format="label-studio").picks
    (port,), here = free_ports(1), Path.cwd()
    command = [os.environ["LABEL_STUDIO"], "start", "--no-browser", "--internal-host", "127.0.0.1"]
    command += ["--port", str(port), "--data-dir", "studio", "--enable-legacy-api-token"]
    command += [
        "--username",
        "test@example.com",
        "--password",
        "test-only-1",
        "--user-token",
        "test-token",
    ]
    off = ["COLLECT_ANALYTICS", "LATEST_VERSION_CHECK"]
    environment = dict.fromkeys(off, "false") | {"SENTRY_DSN": "", "FRONTEND_SENTRY_DSN": ""}
    environment |= {"LOCAL_FILES_SERVING_ENABLED": "true", "LOCAL_FILES_DOCUMENT_ROOT": str(here)}
    client = httpx.Client(
        base_url=f"http://127.0.0.1:{port}",
        headers={"Authorization": "Token test-token"},
        event_hooks={"response": [httpx.Response.raise_for_status]},
        timeout=60,
        trust_env=False,
    )
    with serving(command, port, **environment), client:
        config = {"title": "Round trip", "label_config": Path("batch/config.xml").read_text()}
        project = client.post("/api/projects/", json=config).json()["id"]
        client.post(
            "/api/storages/localfiles/", json={"project": project, "path": str(here / "batch")}
        )
        client.post(
            f"/api/projects/{project}/import", json=json.loads(Path("batch/tasks.json").read_text())
        )
        tasks = client.get("/api/tasks/", params={"project": project, "fields": "all"}).json()[
            "tasks"
        ]
        for number, (task, pick) in enumerate(
            zip(sorted(tasks, key=lambda t: t["id"]), picks, strict=True)
        ):
            assert client.get(task["data"]["image"]).content == Path(pick.path).read_bytes()
            answer = {"result": task["predictions"][0]["result"], "was_cancelled": number == 0}
            client.post(f"/api/tasks/{task['id']}/annotations/", json=answer)
        for kind, suffix in (("JSON", "json"), ("JSON_MIN", "json"), ("CSV", "csv")):
            export = client.get(f"/api/projects/{project}/export", params={"exportType": kind})
            Path(f"export.{suffix}").write_bytes(export.content)
            merge_labels(f"export.{suffix}", data.pool, f"{kind}.csv")
            found = {(str(Path(r["path"]).resolve()), r["label"]) for r in rows(f"{kind}.csv")}
            assert found == {(pick.path, pick.predicted) for pick in picks[1:]}
