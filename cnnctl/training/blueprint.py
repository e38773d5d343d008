"""A job's programs and their memory, known before anything is allocated or compiled."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

from cnnctl.backends.base import Backend
from cnnctl.backends.devices import open_backend
from cnnctl.backends.host import HostBackend
from cnnctl.compiler.plan import Plan, Program, plan
from cnnctl.data import Data
from cnnctl.errors import InputError
from cnnctl.graph.builder import Precision
from cnnctl.graph.dtypes import DType
from cnnctl.job import Job
from cnnctl.training.inference import Inference
from cnnctl.training.step import Step


class Blueprint:
    """The step, and the inference that takes turns with it in one pool."""

    def __init__(self, job: Job, data: Data, backend: Backend) -> None:
        self.job, self.data, self.backend = job, data, backend
        self.precision = precision_for(job, backend, data.preprocessing.size)
        self.step = Step(job, data, backend, self.precision)
        self.batching = self.step.feed.batching
        shapes = (len(data.classes), data.preprocessing, self.batching.rows)
        self.inference = Inference(job, *shapes, backend, self.precision, self.step.state.weights)

    @cached_property
    def plans(self) -> list[Plan]:
        """The step's, then the inference's."""
        return plan_programs([self.step.program, self.inference.program], self.job, self.backend)

    @property
    def device_bytes(self) -> int:
        """All that training and validation need, the data set aside."""
        own = {tensor for each in self.plans for tensor in each.persistent} - set(self.step.constants)
        scratch = max(self.backend.scratch_bytes(each.launches) for each in self.plans)
        return sum(tensor.nbytes for tensor in own) + max(each.pool_bytes for each in self.plans) + scratch

    @property
    def platform(self) -> str:
        """What the bits of a run depend on, beside its job and data."""
        return f"{self.backend.name} ({self.backend.description}), {self.precision.storage.name}"

    def shortage(self) -> str | None:
        """If the job does not fit: the bytes needed, the bytes free, and a setting that fits."""
        copied = [] if isinstance(self.backend, HostBackend) else self.step.constants
        free = max(0, self.backend.free_bytes() - sum(tensor.nbytes for tensor in copied))
        room = min(free, self.job.memory.limit or free)
        if self.device_bytes <= room:
            return None
        has = f"memory.limit allows {room:,}" if room < free else f"{free:,} are free"
        needs = f"The job needs {self.device_bytes:,} bytes on {self.backend.name}"
        return f"{needs}, and {has}. {self._remedy(room)}"

    def require_room(self) -> None:
        if shortage := self.shortage():
            raise InputError(shortage)

    def _remedy(self, room: int) -> str:
        smaller = self
        while smaller.batching.rows > 1:
            # Memory falls no faster than the rows do, so they must shrink at least in proportion.
            rows = smaller.batching.rows
            rows = max(1, min(rows // 2, rows * room // smaller.device_bytes))
            train = self.job.train.model_copy(update={"micro_batch": rows})
            smaller = Blueprint(self.job.model_copy(update={"train": train}), self.data, self.backend)
            if smaller.device_bytes <= room:
                return f"With train.micro_batch={rows} it needs {smaller.device_bytes:,}."
        return f"Even one sample at a time needs {smaller.device_bytes:,}: use a smaller model or data.size."


def plan_programs(programs: Sequence[Program], job: Job, backend: Backend) -> list[Plan]:
    """Every program that runs gets its algorithms and its memory here."""
    if job.memory.level not in ("auto", 2):
        raise InputError(f"memory.level {job.memory.level} is not available; use 2 or auto")
    return [plan(program, backend) for program in programs]


def backend_for(job: Job) -> Backend:
    return open_backend(job.device, None if job.threads == "auto" else job.threads)


def precision_for(job: Job, backend: Backend, size: tuple[int, int]) -> Precision:
    """Rows of features have too few products to gain from 16 bits, so `auto` keeps them wide."""
    if job.precision == "auto":
        usual = backend.precisions[0]
        return Precision(usual.widened if size == (1, 1) else usual, backend.wide_sums)
    if DType[job.precision] not in backend.precisions:
        offered = " or ".join(dtype.name for dtype in backend.precisions)
        raise InputError(f"{backend.name} cannot run in {job.precision}. Set precision to {offered}.")
    return Precision(DType[job.precision], backend.wide_sums)
