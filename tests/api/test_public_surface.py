"""What is public is a promise, so it is listed here. Add to these lists; never take away."""

import dataclasses
import importlib
import inspect
import pkgutil
import re

import pytest

import leakguard

NAMES = {
    "leakguard": "Leak LeakError Monitor Site explain find_leaks no_leaks snapshot",
    "leakguard.metrics": "PrometheusCollector",
    "leakguard.testing": "check_growth check_service",
    "leakguard.service": "Service State StopTimeout run",
    "leakguard.samples": "Event EventPublisher EventSystem PartitionManager Pod QueueConfig Scheduler Subscription"
    " UserGroupCache",
}


def test_every_other_module_is_private():
    modules = [module.name for module in pkgutil.walk_packages(leakguard.__path__, "leakguard.")]
    assert {name for name in modules if "._" not in name} == NAMES.keys() - {"leakguard"}


@pytest.mark.parametrize("module", NAMES)
def test_exports(module):
    imported = importlib.import_module(module)
    assert sorted(imported.__all__) == NAMES[module].split()
    assert all(getattr(imported, name).__doc__ for name in imported.__all__)


@pytest.mark.parametrize(
    ("function", "parameters"),
    [
        (leakguard.no_leaks, "function grace allow kinds"),
        (leakguard.find_leaks, "grace allow kinds"),
        (leakguard.Monitor, "interval window blocking resources exemptions on_finding"),
        (leakguard.metrics.PrometheusCollector, "monitor max_functions"),
        (leakguard.testing.check_growth, "action allow"),
        (leakguard.testing.check_service, "factory exercise refusals timeout"),
        (leakguard.service.Service.spawn, "self coro name critical"),
        (leakguard.service.Service.stop, "self timeout"),
        (leakguard.service.Service.supervise, "self factory restarts backoff max_backoff name"),
        (leakguard.service.Service.start_child, "self service"),
        (leakguard.service.run, "service stop_timeout"),
    ],
)
def test_parameters(function, parameters):
    assert " ".join(inspect.signature(function).parameters) == parameters


def test_a_leaks_fields():
    assert " ".join(field.name for field in dataclasses.fields(leakguard.Leak)) == (
        "kind name function test fixture package worker created_by stack waiting_on exempt exemption after_failure"
        " daemon pid top_function generic test_file shared sequence judged allowed errored callers parent cancelled"
        " in_cycle likely_fix origin test_line stuck error seconds shard cancelled_at left held_by replay"
    )


def test_a_sites_fields():
    assert " ".join(field.name for field in dataclasses.fields(leakguard.Site)) == (
        "kind function created_by origin alive started oldest waiting_on stack exempt verdict stuck retained callers"
        " at waits parent died error held_by seconds"
    )


def test_flags_and_ini_keys(project):
    text = project.python("-m", "pytest", "-p", "leakguard", "--help").output
    keys = {"scope", "mode", "grace", "kinds", "callers", "exemptions", "json", "markdown", "strict"}
    keys |= {"blocking", "resources", "sweeps", "cancel", "hang"}
    switches = {"probe", "baseline", "baseline-paths", "prune", "repeat", "replay"}
    assert set(re.findall(r"^  leakguard_(\w+)", text, re.MULTILINE)) == keys
    assert set(re.findall(r"^  --leakguard-([\w-]+)", text, re.MULTILINE)) == keys | switches
