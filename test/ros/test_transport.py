"""Pins the private API of rclpy that delta_perception.ros.transport uses, and keeps it in that package.

Each test uses rclpy directly and is named for one member, so that an incompatible upgrade names the cause.
"""

import ast
import ctypes
import re
import time
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path

import pytest

pytest.importorskip("rclpy")

import rclpy
from rclpy.callback_groups import CallbackGroup
from rclpy.serialization import serialize_message
from sensor_msgs.msg import CompressedImage, Image
from std_msgs.msg import String

from delta_perception.interfaces import build_header_fields
from delta_perception.ros.conversion import build_ros_message, get_type_name
from delta_perception.ros.transport import qos
from test.support import graph
from test.support.source_files import list_imports, parse_modules

TRANSPORT_DIRECTORY = Path("delta_perception/ros/transport")
PACKAGES = ("delta_perception", "bev_fusion", "delta_tools")
HANDLE_MEMBERS = {"handle", "pointer"}
PINNED_USES = {
    "rclpy.impl.implementation_singleton.rclpy_implementation",
    "librcl.so",
    "handle",
    "pointer",
    "_CREATE_ROS_MESSAGE",
    "_DESTROY_ROS_MESSAGE",
}
IMAGE_FIELDS = {
    Image: {"height": 2, "width": 3, "encoding": "mono8", "is_bigendian": 1, "step": 4},
    CompressedImage: {"format": "jpeg"},
}


class NonExecutingGroup(CallbackGroup):
    def can_execute(self, entity):
        return False


@pytest.fixture
def serialized_take():
    """The module, imported late so that a missing C symbol fails only the tests that need it."""
    return import_module("delta_perception.ros.transport.serialized_take")


def connect_topic(client, message_type=String, topic="pinned"):
    """Return a publisher and a matched subscription whose messages the executor leaves in the queue."""
    publisher = client.node.create_publisher(message_type, topic, qos.OUTPUT)
    subscription = client.node.create_subscription(
        message_type, topic, pytest.fail, qos.OUTPUT, callback_group=NonExecutingGroup()
    )
    graph.wait_until(
        client, lambda: publisher.get_subscription_count() and subscription.get_publisher_count()
    )
    return publisher, subscription


def create_wait_set(client, *subscriptions):
    from rclpy.impl.implementation_singleton import rclpy_implementation

    wait_set = rclpy_implementation.WaitSet(len(subscriptions), 0, 0, 0, 0, 0, client.node.context.handle)
    for subscription in subscriptions:
        wait_set.add_subscription(subscription.handle)
    return wait_set


def deliver_message(client, publisher, subscription, message):
    publisher.publish(message)
    create_wait_set(client, subscription).wait(graph.TIMEOUT_S * 10**9)


@contextmanager
def allocate_c_message(serialized_take, message_type):
    create, destroy = serialized_take._get_allocation_functions(message_type)
    address = create()
    try:
        yield address
    finally:
        destroy(address)


def test_wait_set_takes_the_subscription_count_first_and_the_context_handle_last(client):
    _, subscription = connect_topic(client)
    with pytest.raises(RuntimeError, match="full"):
        create_wait_set(client, subscription).add_subscription(subscription.handle)


def test_wait_set_wait_takes_nanoseconds_and_returns_on_a_timeout(client):
    _, subscription = connect_topic(client)
    for timeout_ns in (0, 50_000_000):
        wait_set, start_ns = create_wait_set(client, subscription), time.monotonic_ns()
        wait_set.wait(timeout_ns)
        assert time.monotonic_ns() - start_ns >= timeout_ns / 2  # a lower bound holds under any load
        assert list(wait_set.get_ready_entities("subscription")) == []


def test_wait_set_get_ready_entities_returns_the_handle_pointers_of_ready_subscriptions(client):
    (_, idle), (publisher, ready) = connect_topic(client, topic="idle"), connect_topic(client)
    wait_set = create_wait_set(client, idle, ready)
    publisher.publish(String())
    wait_set.wait(graph.TIMEOUT_S * 10**9)
    assert list(wait_set.get_ready_entities("subscription")) == [ready.handle.pointer]
    assert idle.handle.pointer != ready.handle.pointer


def test_wait_set_clear_entities_allows_reuse_and_a_queued_message_stays_ready(client):
    publisher, subscription = connect_topic(client)
    deliver_message(client, publisher, subscription, String())
    wait_set = create_wait_set(client, subscription)
    for _ in range(2):
        wait_set.clear_entities()
        wait_set.add_subscription(subscription.handle)
        wait_set.wait(0)
        assert list(wait_set.get_ready_entities("subscription")) == [subscription.handle.pointer]


def test_subscription_handle_defers_destruction_while_it_is_entered(client):
    publisher, subscription = connect_topic(client)
    deliver_message(client, publisher, subscription, String())
    with (handle := subscription.handle):
        client.node.destroy_subscription(subscription)
        assert handle.take_message(String, True) is not None


def test_subscription_handle_take_message_returns_the_cdr_bytes_first_or_none(client):
    (publisher, subscription), message = connect_topic(client), String(data="abc")
    assert subscription.handle.take_message(String, True) is None
    deliver_message(client, publisher, subscription, message)
    assert bytes(memoryview(subscription.handle.take_message(String, True)[0])) == serialize_message(message)


def test_callback_group_can_execute_keeps_a_subscription_from_the_executor(client):
    publisher, subscription = connect_topic(client)
    control_messages = graph.collect_messages(client, String, "pinned")
    graph.wait_until(client, lambda: publisher.get_subscription_count() == 2)
    deliver_message(client, publisher, subscription, String())
    graph.wait_until(client, lambda: control_messages)
    assert subscription.handle.take_message(String, True) is not None


def test_librcl_exports_rcl_take():
    assert hasattr(ctypes.CDLL("librcl.so"), "rcl_take")


@pytest.mark.parametrize("member", ["_CREATE_ROS_MESSAGE", "_DESTROY_ROS_MESSAGE"])
@pytest.mark.parametrize("message_type", IMAGE_FIELDS)
def test_message_metaclass_has_an_unnamed_capsule_once_it_is_subscribed(client, message_type, member):
    connect_topic(client, message_type)
    is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_IsValid", ctypes.pythonapi)
    )
    assert is_valid(getattr(type(message_type), member), None)


def test_rcl_take_returns_subscription_take_failed_for_an_empty_queue(client, serialized_take):
    _, subscription = connect_topic(client, Image)
    with allocate_c_message(serialized_take, Image) as address:
        return_code = serialized_take._rcl_take(subscription.handle.pointer, address, None, None)
    assert return_code == serialized_take.RCL_RET_SUBSCRIPTION_TAKE_FAILED


@pytest.mark.parametrize("message_type", IMAGE_FIELDS)
def test_rcl_take_fills_a_c_message_with_the_declared_layout(client, serialized_take, message_type):
    publisher, subscription = connect_topic(client, message_type)
    fields, data = IMAGE_FIELDS[message_type], list(range(8))
    assert list(message_type.get_fields_and_field_types()) == ["header", *fields, "data"]
    header = build_header_fields(7 * 10**9 + 9, "camera")
    message = build_ros_message(message_type, fields | {"header": header, "data": data})
    deliver_message(client, publisher, subscription, message)
    with allocate_c_message(serialized_take, message_type) as address:
        return_code = serialized_take._rcl_take(subscription.handle.pointer, address, None, None)
        assert return_code == serialized_take.RCL_RET_OK
        c_message = serialized_take.MESSAGE_STRUCTURES[get_type_name(message_type)].from_address(address)
        assert (c_message.sec, c_message.nanosec, c_message.frame_id.decode_text()) == (7, 9, "camera")
        assert c_message.get_metadata() == tuple(fields.values())
        assert list(ctypes.string_at(c_message.data.address, c_message.data.size)) == data


@pytest.fixture(scope="module")
def private_members():
    """The names with one leading underscore that rclpy or a generated message class defines."""
    sources = "\n".join(path.read_text("utf-8") for path in Path(rclpy.__file__).parent.rglob("*.py"))
    names = {*re.findall(r"(?:self\.|def |class )(_\w+)", sources), *vars(type(Image))}
    return {name for name in names if re.match(r"_[^_]", name)}


def find_private_uses(path, tree, private_members):
    """Return the private imports, C libraries and attributes of rclpy that the module at `path` uses."""
    imports, nodes = list_imports(tree), list(ast.walk(tree))
    uses = {name for name in imports if re.match(r"rclpy\.(impl\b|(.*\.)?_)", name)}
    strings = [node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)]
    uses |= {string for string in strings if re.match(r"lib(rcl|rmw)|rclpy\.(impl|_)", string)}
    if "ros" not in path.parts and not any(name.startswith("rclpy") for name in imports):
        return uses
    attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
    defined_names = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    defined_names |= {node.attr for node in attributes if isinstance(node.ctx, ast.Store)}
    for node in attributes:
        receiver = ast.unparse(node.value)
        if receiver == "self" and node.attr in defined_names:
            continue
        if node.attr in HANDLE_MEMBERS | private_members or (receiver, node.attr) == ("rclpy", "impl"):
            uses.add(node.attr)
    return uses


@pytest.mark.parametrize(
    "source",
    [
        "from rclpy.impl import implementation_singleton",
        "from rclpy.node import _rclpy",
        "rclpy.impl.implementation_singleton",
        "node.context.handle",
        "node._subscriptions",
        "self._state_machine",
        "type(Image)._TYPE_SUPPORT",
        "ctypes.CDLL('librcl.so')",
    ],
)
def test_a_private_use_is_detected(private_members, source):
    assert find_private_uses(Path("ros/module.py"), ast.parse(source), private_members)


def test_no_module_outside_the_transport_package_uses_the_private_api(private_members):
    uses_by_path = {
        str(path): uses
        for path, tree in parse_modules(*PACKAGES).items()
        if not path.is_relative_to(TRANSPORT_DIRECTORY)
        and (uses := find_private_uses(path, tree, private_members))
    }
    assert uses_by_path == {}


def test_the_transport_package_uses_only_the_pinned_private_api(private_members):
    modules = parse_modules(TRANSPORT_DIRECTORY)
    uses = {use for path, tree in modules.items() for use in find_private_uses(path, tree, private_members)}
    assert uses == PINNED_USES
