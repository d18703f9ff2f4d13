"""The values of `DistributedOptimizer`'s `sync` argument."""

from dataclasses import dataclass, field, fields

from hvd_dgc import checks


@dataclass(frozen=True)
class Sync:
    """Each option is a switch, or a whole number that is at least 1 unless it says otherwise."""

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            if option.type is bool:
                checks.switch(option.name, value)
            else:
                value = checks.whole_number(
                    option.name, value, least=option.metadata.get("least", 1)
                )
                object.__setattr__(self, option.name, value)


@dataclass(frozen=True)
class LocalSGD(Sync):
    """Workers train on their own, and average their weights from time to time.

    Args:
        k_step: The number of steps between averages.
        begin_step: Each of this many first steps is followed by an average.
        adaptive: Choose each period, up to 16 steps, from the loss and the learning rate.
    """

    k_step: int
    begin_step: int = field(default=1, metadata={"least": 0})
    adaptive: bool = False


@dataclass(frozen=True)
class GeoSGD(Sync):
    """Workers train on their own, and trade their changes with servers while they go on.

    Args:
        k_step: The number of steps between pushes. A push waits for the reply to the last one.
        servers: How many of the last ranks are servers.
    """

    k_step: int = 100
    servers: int = 1


@dataclass(frozen=True)
class AsyncSGD(Sync):
    """Workers push gradients and pull weights, and servers run the optimizer.

    Args:
        servers: How many of the last ranks are servers.
        send_queue_size: A step waits while this many gradients are queued.
        max_merge_var_num: A push is the sum of at most this many gradients.
        send_wait_times: How many times a push waits 10 ms for a gradient to add.
        min_send_grad_num_before_recv: The number of gradients to push between two pulls.
        independent_recv_thread: Pull in a second thread, so that pushes do not wait for it.
        thread_pool_size: The threads that merge gradients, one table or dtype at a time each.
        use_thread_barrier: Workers wait for each other after every `max_merge_var_num` steps.
        runtime_split_send_recv: Cut dense tensors to load the servers evenly. That suits only
            optimizers that treat each value on its own.
    """

    servers: int = 1
    send_queue_size: int = 2
    max_merge_var_num: int = 2
    send_wait_times: int = field(default=0, metadata={"least": 0})
    min_send_grad_num_before_recv: int = 1
    independent_recv_thread: bool = False
    thread_pool_size: int = 1
    use_thread_barrier: bool = False
    runtime_split_send_recv: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.use_thread_barrier and (self.independent_recv_thread or self.send_wait_times):
            raise ValueError(
                "With use_thread_barrier a worker waits for each full push and its reply, so "
                "independent_recv_thread and send_wait_times do not apply."
            )


KINDS = {kind.__name__: kind for kind in (LocalSGD, GeoSGD, AsyncSGD)}
