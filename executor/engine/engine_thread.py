"""The thread behind an `AsyncEngine` steps the engine, and posts its events to their event loops."""

import asyncio
import contextlib
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple

from executor.engine.engine import Engine
from executor.engine.intake import Prepared
from phases import Event
from phases.host.validation import whole_number

# An idle rank asks this often whether another has work. A first token waits for it, but asking costs CPU.
IDLE_SECONDS = 0.02

Requests = Sequence[Prepared]


class QueueFullError(RuntimeError):
    """The engine has as many unfinished requests as it takes. Try again later."""


class Inbox:
    """An inbox holds the events of requests submitted together, until their event loop reads them."""

    def __init__(self) -> None:
        self.events: asyncio.Queue[tuple[int, Event] | Exception] = asyncio.Queue()
        self.requests: list[int] = []  # The engine's thread fills in their ids.
        self._loop = asyncio.get_running_loop()

    def deliver(self, item: tuple[int, Event] | Exception) -> None:
        with contextlib.suppress(RuntimeError):  # The reader's event loop has closed.
            self._loop.call_soon_threadsafe(self.events.put_nowait, item)


class _Admit(NamedTuple):
    requests: Requests
    inbox: Inbox


class _Abort(NamedTuple):
    inbox: Inbox


class _WhenIdle(NamedTuple):
    """It waits for the requests that came before it, and those that come after wait for it."""

    action: Callable[[Engine], None]
    done: Future[None]


# None tells the thread to stop. No command refers to the engine, so a queue keeps no weights alive.
_Command = _Admit | _Abort | _WhenIdle
_Commands = queue.SimpleQueue[_Command | None]


class EngineThread:
    """The thread never refers to its `AsyncEngine` or a `Stream`, so those are freed once dropped."""

    def __init__(self, engine: Engine, max_requests: int) -> None:
        self._engine, self._max_requests = engine, max_requests
        self._lock = threading.Lock()  # It guards the next four.
        self._futures: weakref.WeakSet[Future[None]] = weakref.WeakSet()
        self._inboxes: weakref.WeakSet[Inbox] = weakref.WeakSet()
        self.unfinished = 0
        self.stopped: Exception | None = None
        self._commands = _Commands()
        self._held_back: deque[_Command] = deque()  # The first of these waits for an idle engine.
        self._exiting = threading.Event()
        self._places: dict[int, tuple[Inbox, int]] = {}  # Each request has an inbox, and an index there.

    def start(self, owner: object) -> threading.Thread:
        """The thread runs until `stop` is called, `owner` is collected or the interpreter exits."""
        thread = threading.Thread(target=self._run, name="specphase", daemon=True)
        # A collection can come at any moment, and a `SimpleQueue` is safe to use from one.
        weakref.finalize(owner, self._commands.put, None).atexit = False
        # This one is tied to the thread, which may still be in a forward after its owner has gone.
        weakref.finalize(thread, _finish_step, weakref.ref(thread), self._commands, self._exiting)
        thread.start()
        return thread

    def check_room(self, count: int) -> None:
        if self.stopped is not None:
            raise self.stopped.with_traceback(None)
        whole_number("the number of requests submitted together", count, 0, self._max_requests)
        if self.unfinished + count > self._max_requests:
            raise QueueFullError(
                f"{self.unfinished} requests are unfinished; the limit is {self._max_requests}"
            )

    def admit(self, requests: Requests) -> Inbox:
        inbox = Inbox()
        with self._lock:
            self.check_room(len(requests))
            self.unfinished += len(requests)
            self._inboxes.add(inbox)
            self._commands.put(_Admit(requests, inbox))
        return inbox

    def abort(self, inbox: Inbox) -> None:
        self._commands.put(_Abort(inbox))

    def when_idle(self, action: Callable[[Engine], None]) -> Future[None]:
        done = Future[None]()
        with self._lock:
            self.check_room(0)
            self._futures.add(done)
            self._commands.put(_WhenIdle(action, done))
        return done

    def stop(self, reason: Exception) -> None:
        with self._lock:
            self.stopped = self.stopped or reason
            self._commands.put(None)

    def _run(self) -> None:
        try:
            while self._obey():
                self._step()
            for command in self._held_back:  # They are aborted with the others.
                if isinstance(command, _Admit):
                    self._carry_out(command)
            for request in self._places:
                self._engine.abort(request)
            while self._engine.busy and not self._exiting.is_set():
                self._step()
        except BaseException as error:
            # Whatever a rule or an observer raises, no reader may be left waiting.
            reason = _for_readers(error)
            self.stop(reason)
            for inbox in self._inboxes:
                inbox.deliver(reason)
        for done in self._futures:
            if not done.done() and done.set_running_or_notify_cancel():
                done.set_exception(self.stopped)

    def _obey(self) -> bool:
        """Carry out commands until there is a step to take. Return False once told to stop."""
        while not (self._engine.busy and self._commands.empty()):
            if self._held_back and not self._engine.busy:
                self._release_held_back()
                continue
            try:
                command = self._commands.get(timeout=IDLE_SECONDS if self._engine.ranks > 1 else None)
            except queue.Empty:
                break
            if command is None:
                return False
            self._take(command)
        return True

    def _take(self, command: _Command) -> None:
        aborts_admitted = isinstance(command, _Abort) and bool(command.inbox.requests)
        if isinstance(command, _WhenIdle) or (self._held_back and not aborts_admitted):
            self._held_back.append(command)
        else:
            self._carry_out(command)

    def _release_held_back(self) -> None:
        (first, *later), self._held_back = self._held_back, deque()
        self._carry_out(first)
        for command in later:
            self._take(command)

    def _carry_out(self, command: _Command) -> None:
        match command:
            case _Admit(requests, inbox):
                inbox.requests = self._engine.submit_prepared(requests)
                self._places |= {request: (inbox, index) for index, request in enumerate(inbox.requests)}
            case _Abort(inbox):
                for request in inbox.requests:
                    self._engine.abort(request)
            case _WhenIdle(action, done) if done.set_running_or_notify_cancel():
                try:
                    action(self._engine)
                except BaseException as error:
                    done.set_exception(_for_readers(error))
                else:
                    done.set_result(None)

    def _step(self) -> None:
        for event in self._engine.step():
            inbox, index = self._places[event.request_id]
            if event.result is not None:
                del self._places[event.request_id]
                with self._lock:
                    self.unfinished -= 1
            inbox.deliver((index, event))


def _for_readers(error: BaseException) -> Exception:
    """Wrap an error that would cancel a reader, stop its event loop or end its stream in silence."""
    if isinstance(error, Exception) and not isinstance(error, StopIteration | StopAsyncIteration):
        return error
    wrapped = RuntimeError(f"the engine was stopped by {error!r}")
    wrapped.__cause__ = error
    return wrapped


def _finish_step(
    reference: weakref.ref[threading.Thread], commands: _Commands, exiting: threading.Event
) -> None:
    """Wait for the step, since an interpreter aborts if it exits with a daemon thread in native code."""
    if thread := reference():
        exiting.set()
        commands.put(None)
        thread.join()
