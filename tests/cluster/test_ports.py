"""A task's port admits the job's hosts and no other, with each host in a network namespace."""

import pytest

from tests.support import harness, jobs, launching, netns
from tests.support.harness import wait_until

pytestmark = pytest.mark.slow
PORT = 2222


@pytest.fixture
def network(shell):
    launching.need_hosts()
    hosts = ["master", "worker", "ps", "spare", "outsider"]
    return shell.enter_context(netns.Network(hosts))


def start(shell, network, task, host, flags):
    return shell.start(*task, *flags, host=network.name(host))


def test_the_port_follows_hosts_that_are_multi_homed_named_late_and_replaced(shell, network):
    job = launching.HeldJob(shell.folder)
    tasks = harness.cluster_flags([f"m:{PORT}", f"w:{PORT}"], [f"p:{PORT}"])
    names = {name[0]: network.address(name) for name in ("master", "worker", "ps")}
    # These two connect from addresses that no name resolves to.
    for host, source in (("master", "10.77.0.101"), ("worker", "10.77.0.102")):
        route = f"route replace 10.77.0.0/24 dev eth0 src {source}"
        network.ip(host, f"address add {source}/32 dev eth0", route)
    places = {"worker-0": "master", "worker-1": "worker", "ps-0": "ps"}
    running = {t: start(shell, network, tasks[t], host, job.flags) for t, host in places.items()}
    wait_until(lambda: all(shell.beat(task).get("serving") for task in tasks), explain=shell.logs)
    assert not network.connects("worker", names["p"], PORT)

    for host in network.hosts:
        network.set_names(host, names)
    wait_until(lambda: job.is_under_way(shell.train_dir), explain=shell.logs)
    assert network.connects("worker", "p", PORT)
    assert not any(network.connects("outsider", name, PORT) for name in names)
    assert not network.connects("spare", "p", PORT)

    running["worker-1"].kill()
    for host in network.hosts:
        network.set_names(host, names | {"w": network.address("spare")})
    running["worker-1"] = start(shell, network, tasks["worker-1"], "spare", job.flags)
    wait_until(lambda: network.connects("spare", "p", PORT), explain=shell.logs)
    wait_until(lambda: not network.connects("worker", "p", PORT), explain=shell.logs)
    job.release()
    for task in running.values():
        task.wait()
    job.assert_trained(shell.train_dir)


def test_a_job_on_ipv6_is_closed_to_an_outsider_in_both_families(shell, network):
    for number, host in enumerate(network.hosts, 1):
        network.ip(host, f"address add fd77::{number}/64 dev eth0 nodad")
    job = launching.HeldJob(shell.folder)
    tasks = harness.cluster_flags([f"[fd77::1]:{PORT}"], [f"[fd77::3]:{PORT}"])
    flags = [*job.flags, "--allow_hosts=fd77::4"]
    for task, host in (("worker-0", "master"), ("ps-0", "ps")):
        start(shell, network, tasks[task], host, flags)
    wait_until(lambda: job.is_under_way(shell.train_dir), explain=shell.logs)
    assert network.connects("spare", "fd77::3", PORT, secs=30)
    assert network.connects("ps", "127.0.0.1", PORT)
    assert not any(network.connects("outsider", each, PORT) for each in ("fd77::3", "ps"))


def test_a_task_on_loopback_admits_only_its_own_machine_even_without_ipv6(shell, network):
    network.ip("ps", "address delete ::1/128 dev lo")
    task = harness.cluster_flags(["localhost:2221"], [f"localhost:{PORT}"])["ps-0"]
    start(shell, network, task, "ps", jobs.flags()).wait_for_text("Serving")
    assert network.connects("ps", "localhost", PORT)
    assert not network.connects("outsider", "ps", PORT)


def test_a_task_whose_address_is_rewritten_names_the_flag_that_admits_it(shell, network):
    # As behind a NAT, its connections come from an address that it cannot see for itself.
    network.ip(
        "master",
        "address add 10.77.0.101/32 dev eth0",
        "route add 10.77.0.0/24 dev eth0 src 10.77.0.101 table 7",
        f"rule add dport {PORT} table 7",
    )
    tasks = harness.cluster_flags(["master:2221"], [f"ps:{PORT}"])
    ps = start(shell, network, tasks["ps-0"], "ps", jobs.flags())
    ps.wait_for_text("Serving")
    master = start(shell, network, tasks["worker-0"], "master", jobs.flags())
    master.wait_for_text("--allow_hosts")
    ps.kill()
    start(shell, network, tasks["ps-0"], "ps", [*jobs.flags(), "--allow_hosts=10.77.0.96/28"])
    master.wait()
    assert jobs.times_seen(shell.train_dir).tolist() == [1] * 256
