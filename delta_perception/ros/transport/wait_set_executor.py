"""Dispatches a node's subscriptions and timers.

rclpy's executor iterates over all of a node's entities for each message, which takes longer than handling the
message. It therefore runs only the services.
"""

import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from rclpy.context import Context
from rclpy.impl.implementation_singleton import rclpy_implementation

from delta_perception.ros.transport.subscription import MatchingSubscription

# Images that arrive together are copied out of DDS in parallel.
_TAKE_THREAD_POOL = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "taker")


@dataclass
class _Timer:
    period_s: float
    callback: Callable[[], None]
    due_s: float = 0.0


class WaitSetExecutor:
    """An executor that dispatches ready small messages before images. Its timers use the steady clock."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._subscriptions: list[MatchingSubscription] = []
        self._timers: list[_Timer] = []

    def add_subscription(self, subscription: MatchingSubscription) -> None:
        self._subscriptions.append(subscription)
        subscription_count = len(self._subscriptions)
        self._wait_set = rclpy_implementation.WaitSet(subscription_count, 0, 0, 0, 0, 0, self._context.handle)

    def add_timer(self, period_s: float, callback: Callable[[], None]) -> None:
        self._timers.append(_Timer(period_s, callback, time.monotonic() + period_s))

    def clear(self) -> None:
        for subscription in self._subscriptions:
            subscription.close()
        self._subscriptions, self._timers = [], []

    def match_publishers(self) -> None:
        for subscription in self._subscriptions:
            subscription.match_publishers()

    def process_events(self, duration_s: float) -> None:
        """Dispatch messages and timers for `duration_s`."""
        end_s = time.monotonic() + duration_s
        while (now_s := time.monotonic()) < end_s:
            # Messages first: a deadline must not expire for a message that is already queued.
            self._dispatch_messages(max(min([end_s, *(timer.due_s for timer in self._timers)]) - now_s, 0))
            for timer in self._timers:
                if timer.due_s <= now_s:
                    timer.due_s = now_s + timer.period_s
                    timer.callback()

    def _dispatch_messages(self, timeout_s: float) -> None:
        if not self._subscriptions:
            time.sleep(timeout_s)
            return
        self._wait_set.clear_entities()
        for subscription in self._subscriptions:
            self._wait_set.add_subscription(subscription.handle)
        self._wait_set.wait(round(timeout_s * 1e9))
        ready_pointers = self._wait_set.get_ready_entities("subscription")
        ready_subscriptions = [
            subscription
            for subscription in self._subscriptions
            if subscription.handle.pointer in ready_pointers
        ]
        for subscription in ready_subscriptions:
            if not subscription.is_image:
                subscription.dispatch_pending_messages()
        image_subscriptions = [subscription for subscription in ready_subscriptions if subscription.is_image]
        map_function = _TAKE_THREAD_POOL.map if len(image_subscriptions) > 1 else map
        for subscription, message in zip(
            image_subscriptions,
            map_function(MatchingSubscription.take_message, image_subscriptions),
            strict=True,
        ):
            if message is not None:
                subscription.callback(message)
