"""What a learner's daemon does for its owner. The market's code loads only when it is used."""

import json
import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any

from peer.base import progress
from peer.base.errors import InputError, PeerError, ProtocolError
from peer.data.following import POLL_SECONDS
from peer.home.home import Home
from peer.home.settings import LearnerSettings
from peer.live import LEARNER_SERVICE
from peer.live.feed import check_owner, unpack_rows
from peer.protocol.envelope import RefusalError
from peer.transport.server import Call, Route
from peer.v1 import envelope_pb2 as wire
from peer.v1 import live_pb2 as pb

if TYPE_CHECKING:
    from peer.live.loop import MarketLoop

log = logging.getLogger("peer")


class LearnerService:
    def __init__(self, home: Home, task_with: Callable[[dict[str, Any]], LearnerSettings]) -> None:
        self._home = home
        self._task_with = task_with
        self._loop: MarketLoop | None = None
        self._started, self._stopped = threading.Event(), threading.Event()
        self._job = pb.Job()  # replaced whole at each change
        self._job_changed = threading.Condition()

    def services(self) -> Mapping[str, Sequence[Route]]:
        routes = [
            Route("Start", pb.JobRequest, self._start),
            Route("Watch", pb.JobQuery, self._watch, streams=True),
            Route("Observe", pb.Observations, self._observe),
            Route("Ticks", pb.TickQuery, self._ticks, streams=True),
        ]
        return {LEARNER_SERVICE: routes}

    @property
    def fault(self) -> str | None:
        return self._loop.fault if self._loop else None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._started.set)
            home, terms = self._home, self._home.settings.live
            is_owing = any(d.is_live and not d.is_closed for d in home.deals.outstanding("learner"))
            if is_owing and (not terms or terms.purchase):
                from peer.live import pay

                pay.wind_up(home, early=[""])  # the adaptive market is no longer wanted
            if terms:
                from peer.live.loop import MarketLoop
                from peer.live.store import Store

                self._loop = MarketLoop(home, stack.enter_context(closing(Store(home.path))))
                stack.enter_context(self._loop.running())
            stack.callback(self._stopped.set)
            self._started.set()
            yield

    def _start(self, call: Call[pb.JobRequest]) -> wire.Signed:
        check_owner(call, self._home.identity.id)
        if call.body.kind not in (pb.JOB_KIND_SURVEY, pb.JOB_KIND_DRY_RUN, pb.JOB_KIND_PURCHASE):
            raise ProtocolError("a job needs a kind")
        try:
            task = self._task_with(dict(json.loads(call.body.settings_json or "{}")))
        except (ValueError, TypeError) as error:
            raise ProtocolError(f"settings_json: {error}") from None
        name = call.request.header.request_id.hex()
        with self._job_changed:
            if self._job.id != name:
                if self._job.id and not _has_ended(self._job):
                    raise RefusalError(wire.REASON_WRONG_STATE, f"job {self._job.id} is under way")
                self._job = pb.Job(id=name, step="Starting")
                # If the daemon stops first, the same purchase later takes up where it was cut.
                threading.Thread(target=self._run, args=(call.body.kind, task), daemon=True).start()
            return call.reply(self._job)

    def _run(self, kind: pb.JobKind, task: LearnerSettings) -> None:
        from peer.learner import commands

        progress.watcher.set(
            lambda step, done, total: self._update(step=step, done=done, total=total)
        )
        try:
            if kind == pb.JOB_KIND_SURVEY:
                result = commands.survey(self._home, task)
            else:
                result = commands.buy(self._home, task, dry_run=kind == pb.JOB_KIND_DRY_RUN)
            self._update(result_json=result.model_dump_json())
        except (PeerError, OSError) as error:
            self._update(error=str(error))
        except Exception:
            log.exception("a job failed")
            self._update(error="it failed, and the daemon's log says why")

    def _update(self, **fields: Any) -> None:
        with self._job_changed:
            self._job = pb.Job(id=self._job.id, **fields)
            self._job_changed.notify_all()

    def _watch(self, call: Call[pb.JobQuery]) -> Iterator[wire.Signed]:
        check_owner(call, self._home.identity.id)
        told = pb.Job()
        while call.is_active() and not self._stopped.is_set() and not _has_ended(told):
            with self._job_changed:
                if self._job is told:
                    self._job_changed.wait(POLL_SECONDS)
                job = self._job
            if not job.id or job.id != call.body.id:
                raise RefusalError(wire.REASON_WRONG_STATE, "that is not the latest job")
            if job is not told:
                yield call.reply(told := job)

    def _observe(self, call: Call[pb.Observations]) -> wire.Signed:
        loop = self._live(call)
        try:
            own = loop.market.setup.own
            count = loop.observe(unpack_rows(call.body.rows, own.names, own.categories))
        except InputError as error:
            raise ProtocolError(str(error)) from None
        latest = loop.store.ticks(loop.market.setup.model, None)
        return call.reply(pb.Observed(ticks=count, latest=latest[0] if latest else None))

    def _ticks(self, call: Call[pb.TickQuery]) -> Iterator[wire.Signed]:
        loop = self._live(call)
        after = call.body.after if call.body.HasField("after") else None
        while call.is_active() and not self._stopped.is_set():
            with loop.ticked:
                ticks = loop.store.ticks(loop.market.setup.model, after)
                if not ticks and not call.body.follow:
                    return
                if not ticks:
                    loop.ticked.wait(POLL_SECONDS)
            for tick in ticks:
                after = tick.time
                yield call.reply(tick)

    def _live(self, call: Call[Any]) -> "MarketLoop":
        check_owner(call, self._home.identity.id)
        self._started.wait()
        if self._loop is None:
            raise RefusalError(
                wire.REASON_WRONG_STATE,
                "it runs no live market; add [learner] and [live] to peer.toml, and restart it",
            )
        return self._loop


def _has_ended(job: pb.Job) -> bool:
    return bool(job.result_json or job.error)
