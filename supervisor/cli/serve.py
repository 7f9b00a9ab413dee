"""Wires the parts into a running daemon, and takes it down in order."""

import gc
import os
import signal
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, suppress
from pathlib import Path

import anyio
from anyio.abc import TaskGroup

from supervisor.cli.listeners import listen_on, tls_context, url_of
from supervisor.cli.log import log, log_events
from supervisor.cli.runtime_folder import RuntimeFolder
from supervisor.cli.web_server import web_server
from supervisor.config.tables import ConfigError
from supervisor.control.app import applications
from supervisor.core.events import Event, StateEvent
from supervisor.host.heap import keep_trimming_heap
from supervisor.host.paths import default_state_dir, locked
from supervisor.host.systemd import Notifier
from supervisor.recorder.recorder import Recorder
from supervisor.runtime.bus import Bus
from supervisor.runtime.leftovers import clear_leftovers
from supervisor.runtime.notifications import Notifications
from supervisor.runtime.reloader import ConfigSource, Reloader
from supervisor.runtime.store import Store
from supervisor.runtime.supervisor import Supervisor


async def serve(source: ConfigSource) -> None:
    """Raises OSError if the state folder or an address cannot be had."""
    contents, config = source.contents(), source.load()
    state_dir = Path(config.server.state_dir or default_state_dir())
    tls, bus, notifier = tls_context(config.server), Bus(), Notifier(os.environ)
    log_events(bus)
    async with AsyncExitStack() as stack:
        stack.enter_context(locked(state_dir))
        store, tcp = Store(state_dir, bus), stack.enter_context(listen_on(config.server.listen, config))
        folder = RuntimeFolder(config.server, tcp)
        stack.push_async_callback(folder.remove)
        control = stack.enter_context(folder.bind_control_socket())
        signals = stack.enter_context(anyio.open_signal_receiver(signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
        tasks = await stack.enter_async_context(anyio.create_task_group())
        stack.callback(tasks.cancel_scope.cancel)

        supervisor = Supervisor(config, bus, store, folder.unit_sockets, tasks)
        supervisor.url = url_of(tcp, has_tls=bool(tls))
        reloader = Reloader(supervisor, source, contents)
        await reloader.begin()
        clear_leftovers(supervisor)
        recorder, notifications = Recorder(supervisor), Notifications(supervisor)
        stack.push_async_callback(recorder.close)
        stack.push_async_callback(notifications.finish)
        stack.push_async_callback(store.save)

        main, others = applications(supervisor, reloader, recorder)
        listen = await stack.enter_async_context(web_server(main, tls, tcp))
        for address, app in others.items():
            await stack.enter_async_context(web_server(app, tls, listen_on(address, config)))
        await tasks.start(folder.keep_listening, control, listen, bus)
        host, port = tcp.getsockname()[:2]
        places = {"dashboard": f"{supervisor.url}/ui", "socket": control.getsockname(), "state_dir": str(state_dir)}
        log.info("listening", host=host, port=port, **places)
        _report_to_systemd(supervisor, notifier)

        gc.freeze()  # or each full collection walks every imported module, while all streams wait
        for loop in (
            supervisor.keep_time,
            supervisor.gpu_sampler.keep_reading,
            reloader.keep_up_with_models,
            store.keep_saved,
            recorder.keep_recording,
            notifications.keep_sending,
            notifier.keep_watchdog_fed,
            keep_trimming_heap,
        ):
            tasks.start_soon(loop)
        await _until_told_to_stop(signals, supervisor, reloader, notifier)


async def _until_told_to_stop(
    signals: AsyncIterator[signal.Signals], supervisor: Supervisor, reloader: Reloader, notifier: Notifier
) -> None:
    async def shut_down(tasks: TaskGroup, force: bool) -> None:
        await supervisor.shut_down(force=force)
        tasks.cancel_scope.cancel()

    async def reload() -> None:
        notifier.reloading()
        with suppress(ConfigError):  # it has become a warning event
            await reloader.reload()
        if not supervisor.world.closing:
            notifier.ready()

    async with anyio.create_task_group() as tasks:
        async for number in signals:
            closing = supervisor.world.closing
            if number is not signal.SIGHUP:
                how = "at once" if closing else "when running work has ended; signal again not to wait"
                log.info("stopping", how=how)
                notifier.stopping()
                tasks.start_soon(shut_down, tasks, closing)
            elif not closing:
                tasks.start_soon(reload)


def _report_to_systemd(supervisor: Supervisor, notifier: Notifier) -> None:
    def report(event: Event | None = None) -> None:
        if event is None or isinstance(event, StateEvent):
            awake = [unit for unit in supervisor.world.units.values() if unit.state != "asleep"]
            words = [f"{unit.name} {unit.state}{' (reduced)' if unit.is_reduced else ''}" for unit in awake]
            notifier.status(", ".join(words) or "all units asleep")

    supervisor.bus.listen(report)
    report()
    notifier.ready()
