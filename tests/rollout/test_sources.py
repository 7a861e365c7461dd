"""Choosing the source of a run's rows, and adding one."""

import sys
from types import SimpleNamespace

import pytest

from megarl import UserError, load_config
from megarl.config import row_sources
from megarl.config.row_sources import RowSource, needs_engines, row_source
from megarl.core.system.stop import StopRequest
from megarl.launch.preflight import prepare_job
from megarl.rollout.sources.choose import open_source
from megarl.rollout.sources.ranks import ONE_RANK
from tests.support.commands import write_live_config
from tests.support.equality import replay_config


def test_a_run_samples_with_engines_by_default(tiny, tmp_path):
    config = load_config(write_live_config(tmp_path, tiny()))
    assert row_source(config).name == "live" and needs_engines(config)


def test_a_replay_has_no_engines(tiny, tmp_path):
    job = prepare_job(replay_config(tmp_path, tiny()))
    source = open_source(job, None, StopRequest(is_deferred=True), ONE_RANK)
    assert job.placement.servers == () and source.engines is None and source.open().steps == 2


class NewSource:
    engines = None

    @classmethod
    def check_settings(cls, config):
        if config.run.steps > 5:
            raise UserError("too many steps")

    @classmethod
    def check_rows(cls, config, model):
        pass

    @classmethod
    def for_rank(cls, job, ranks):
        return cls()


def test_a_new_source_is_one_module_and_one_line(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "megarl.rollout.sources.new", SimpleNamespace(SOURCE=NewSource))
    line = RowSource("new", setting="algorithm.name", value="cispo", reads_data=True)
    monkeypatch.setattr(row_sources, "_SOURCES", [*row_sources._SOURCES, line])
    conf = write_live_config(tmp_path, tiny())

    job = prepare_job(load_config(conf, ["algorithm.name=cispo", "reward.path=null"]))
    assert job.placement.servers == () and "data.train" in job.inputs
    assert isinstance(open_source(job, None, StopRequest(is_deferred=True), ONE_RANK), NewSource)
    with pytest.raises(UserError, match="too many steps"):
        prepare_job(load_config(conf, ["algorithm.name=cispo", "reward.path=null", "run.steps=6"]))
