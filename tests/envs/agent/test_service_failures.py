"""Retries, rate limits, start-up checks and proxies, against stand-in services that fail in every way."""

import socket
import time
from email.utils import formatdate

import pytest

from megarl.config.schema import ToolsConfig
from megarl.core.errors import UserError
from megarl.core.web.client import is_in_cluster, retry_after
from megarl.engines.ports import free_ports
from megarl.envs.agent.research import web_search
from tests.support.agents import call, observations
from tests.support.services import KEYS, hang, huge_page, status

SEARCH = call("search", query="q")
VISIT = call("visit", url="https://site.test/1", goal="g")
ANSWER = "<answer>a</answer>"


@pytest.mark.parametrize("service", ["serper", "reader", "judge"])
@pytest.mark.parametrize("fault", ["429", "500", "hang", "malformed"])
def test_a_fault_is_retried_and_an_outage_fails_the_episode(service, fault, run, services, tmp_path):
    malformed = status(200, " " if service == "reader" else '{"organic": [')
    injected = {"429": status(429), "500": status(500), "hang": hang, "malformed": malformed}[fault]
    limit = {"serper": "tools.search_seconds", "reader": "tools.reader_seconds", "judge": "reward.judge_seconds"}[
        service
    ]
    settings = {limit: 0.7} if fault == "hang" else {}
    services.faults[service] += [injected] * 5
    (failed,) = run([SEARCH, VISIT, ANSWER], settings)
    assert (failed.score.reward, failed.score.status, len(services.seen[service])) == (None, "error", 3)
    (healed,) = run([SEARCH, VISIT, ANSWER], settings)
    assert healed.score.reward is not None and healed.counts["tool_errors"] == 0


def test_running_out_of_credit_fails_the_episode_and_a_dead_page_does_not(run, services):
    services.faults["serper"] += [status(400, '{"message":"Not enough credits"}'), status(400, "Query too long")]
    services.faults["reader"].append(status(402))
    assert "Not enough credits" in run([SEARCH, ANSWER])[0].score.error and "402" in run([VISIT, ANSWER])[0].score.error
    (episode,) = run([SEARCH, call("visit", url="site.test/dead"), call("search", query=[]), ANSWER])
    assert episode.score.reward is not None and episode.counts["tool_errors"] == 3


@pytest.mark.parametrize(
    ("settings", "key", "per_minute"),
    [
        ({}, "", 20),
        ({}, "key", 500),
        ({"reader_url": "https://eu.r.jina.ai/"}, "", 20),
        ({"per_second": 2}, "key", 120),
        ({"reader_url": "http://reader.local:3000"}, "", 3000),
        ({"reader_per_second": 80}, "", 4800),
    ],
)
def test_the_readers_rate(settings, key, per_minute, monkeypatch):
    monkeypatch.setenv("JINA_API_KEYS", key)
    assert 60 * web_search.reader_per_second(ToolsConfig(**settings)) == pytest.approx(per_minute)


def test_servers_share_the_readers_own_rate(run, monkeypatch):
    rates, service = {}, web_search.Service

    def recording(name, url, limits, headers):
        rates[name] = limits.per_second
        return service(name, url, limits, headers)

    monkeypatch.setattr(web_search, "Service", recording)
    run([ANSWER], {"tools.reader_per_second": 6, "rollout.servers": 2})
    assert rates == {"The search service": 25, "The reader service": 3}


@pytest.mark.parametrize("service", ["serper", "reader", "judge"])
def test_a_429_with_retry_after_uses_no_attempt_but_cannot_go_on_for_ever(service, run, services, tmp_path):
    services.faults[service] += [status(429, Retry_After="0")] * 20 + [status(500)] * 2
    assert run([SEARCH, VISIT, ANSWER])[0].score.reward is not None and len(services.seen[service]) == 23
    services.flaky[service] = lambda number: status(429, Retry_After="0")
    (failed,) = run([SEARCH, VISIT, ANSWER], {"tools.cache": tmp_path / "another"})
    assert "answered 429" in failed.score.error and len(services.seen[service]) == 23 + 23


def test_long_pauses_use_attempts_sooner(run, services, monkeypatch):
    monkeypatch.setattr("megarl.core.web.client._FREE_WAIT_SECONDS", 0.05)
    services.flaky["reader"] = lambda number: status(429, Retry_After="0.02")
    assert run([VISIT, ANSWER])[0].score.reward is None and len(services.seen["reader"]) == 2 + 3


def test_a_50_mb_page_is_cut(run, services):
    services.faults["reader"].append(huge_page)
    (text,) = observations(run([VISIT, ANSWER], {"agent.max_observation_chars": 10**5, "tools.max_reply_mb": 0.05})[0])
    assert text.count("x") == int(0.05 * 2**20)


def test_retry_after_and_the_rate_limit_hold_requests_back(run, services):
    services.faults["serper"].append(status(429, Retry_After="1"))
    run([SEARCH, ANSWER])
    first, second = (request["time"] for request in services.seen["serper"])
    assert second - first >= 1 and 25 < retry_after(formatdate(time.time() + 30, usegmt=True)) <= 30
    assert retry_after("soon") is retry_after("") is None and retry_after("0.5") == 0.5
    started = time.monotonic()
    run([call("search", query=list("abcdefgh")), ANSWER], {"tools.per_second": 4})
    assert services.seen["serper"][-1]["time"] - started >= 1


@pytest.mark.parametrize("variable", KEYS)
def test_a_rejected_key_is_found_by_the_first_check(variable, run, services, monkeypatch):
    monkeypatch.setenv(variable, "planted-but-wrong")
    with pytest.raises(UserError, match=variable) as raised:
        run([ANSWER], {"tools.summary_url": f"{services.url}/summary"}, check=True)
    assert "planted" not in str(raised.value)


def test_the_first_check_refuses_a_wrong_address_and_passes_a_busy_service(run, services):
    with pytest.raises(UserError, match="cannot be reached"):
        run([ANSWER], {"reward.judge_url": f"http://127.0.0.1:{free_ports(1)[0]}/v1"}, check=True)
    services.faults["judge"] += [status(200, "<html>A start page</html>")] * 3
    with pytest.raises(UserError, match=r"other than a JSON object.*reward.judge_url"):
        run([ANSWER], check=True)
    services.faults["serper"] += [status(429)] * 3
    services.faults["judge"] += [status(503)] * 3
    assert run([SEARCH, ANSWER], check=True)[0].score.reward is not None


def test_outside_calls_use_the_proxy_and_calls_in_the_cluster_do_not(run, services, monkeypatch):
    for name in ("no_proxy", "NO_PROXY", "https_proxy", "http_proxy"):
        monkeypatch.delenv(name, raising=False)
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        for name in ("HTTPS_PROXY", "HTTP_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy.getsockname()[1]}")
        assert run([SEARCH, ANSWER])[0].score.reward is not None
        run([SEARCH], {"tools.search_url": "https://search.test/", "tools.search_seconds": 1, "tools.attempts": 1})
        with proxy.accept()[0] as connection:
            assert connection.recv(100).startswith(b"CONNECT search.test:443")
    assert all(map(is_in_cluster, ["http://node7:80/", "http://10.0.0.5/", "http://[::1]/", "http://j.svc.local/"]))


def test_the_tool_timeout_spares_the_built_in_search_but_not_a_users_tool_of_that_name(run, services, tmp_path):
    settings = {"agent.tool_seconds": 0.05}
    services.faults["serper"].append(status(429, Retry_After="0.2"))
    assert "Title 0" in observations(run([SEARCH, ANSWER], settings)[0])[0]
    (tmp_path / "own.py").write_text("import asyncio\nasync def search(query: str): await asyncio.sleep(5)")
    settings["agent.tools"] = f"[{tmp_path}/own.py:search, visit]"
    assert observations(run([SEARCH, ANSWER], settings)[0]) == ["Error: search ran out of time."]
