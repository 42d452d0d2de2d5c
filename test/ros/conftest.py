import os
from contextlib import ExitStack

import pytest

from delta_tools.ros.environment import CANDIDATE_DOMAIN_IDS, build_isolated_environment
from delta_tools.ros.processes import NodeProcess
from test.support.tiny_model import write_tiny_model


@pytest.fixture(scope="module", autouse=True)
def isolated_graph(tmp_path_factory):
    """An isolated ROS graph. Each pytest-xdist worker selects from a disjoint set of domain IDs."""
    worker_index = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    worker_count = min(int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")), len(CANDIDATE_DOMAIN_IDS))
    with pytest.MonkeyPatch.context() as patch:
        for name, value in build_isolated_environment(
            CANDIDATE_DOMAIN_IDS[worker_index % worker_count :: worker_count]
        ).items():
            patch.setenv(name, value)
        patch.setenv("ROS_HOME", str(tmp_path_factory.mktemp("ros")))
        yield


@pytest.fixture
def running_nodes():
    """The node processes that must not exit during the client's waits."""
    return []


@pytest.fixture
def start_node(tmp_path, running_nodes):
    with ExitStack() as stack:

        def start_process(program, *ros_arguments, **parameters):
            log = tmp_path / f"{program.name}-{len(running_nodes)}.log"
            running_nodes.append(stack.enter_context(NodeProcess(program, parameters, log, *ros_arguments)))
            return running_nodes[-1]

        yield start_process


@pytest.fixture
def client(isolated_graph, running_nodes):
    from delta_tools.ros.client import open_ros_client

    with open_ros_client(
        "test", check=lambda: [node.raise_if_exited() for node in running_nodes]
    ) as ros_client:
        yield ros_client


@pytest.fixture(scope="session")
def model_parameters(tmp_path_factory):
    """The node parameters for a fast model that always detects one person."""
    directory = tmp_path_factory.mktemp("tiny_model")
    write_tiny_model(directory)
    return {"model": str(directory), "input_size": [64, 96]}
