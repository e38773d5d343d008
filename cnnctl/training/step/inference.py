"""The forward pass alone, for validation and prediction."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from cnnctl.compiler.program import Plan, UnfusedProgram
from cnnctl.compiler.runtime import Runtime
from cnnctl.data import Fields, Samples, Signature, assemble, prepare_for_device
from cnnctl.data.batches.blending import blend_tiles
from cnnctl.data.batches.inference import iterate_batches
from cnnctl.data.samples import Array
from cnnctl.graph.builder import Graph, Precision
from cnnctl.graph.dtypes import DType
from cnnctl.graph.tensor import Tensor
from cnnctl.job import Job
from cnnctl.layers import Network, build_network
from cnnctl.tasks import Outputs
from cnnctl.tasks.scoring import Batch
from cnnctl.training.step.feed import make_batch
from cnnctl.training.step.parameters import collect_tensors, lay_out_parameters

Results = tuple[Tensor, ...]  # These are an output's values, its losses, and any weights of the losses.
Features = Mapping[str, Array]  # These are the outputs of some layers for one batch, by layer.


class Inference:
    """The program of a forward pass. Making one allocates and compiles nothing.

    The host copies each batch in, so one program serves data of any length. It writes nothing that training
    keeps. It reads the flat buffer `weights` if one is given. Otherwise it has a buffer of its own, which
    must be written before the program is linked. The host also copies in the outputs of the `cached` layers.
    """

    def __init__(
        self,
        job: Job,
        signature: Signature,
        rows: int,
        precision: Precision,
        weights: Tensor | None = None,
        cached: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.signature, self.rows, self.real, self.batch = signature, rows, precision.real, make_batch()
        self.stored = prepare_for_device(_make_blank_sample(signature), signature, precision.real).map(
            lambda one: Tensor((rows, *one.shape), DType[one.dtype.name], "batch", persistent=True)
        )
        self.features = {
            name: Tensor(x.shape, x.dtype, "features", persistent=True) for name, x in (cached or {}).items()
        }
        graph = Graph(precision)
        given = assemble(graph, self.batch, self.stored, lambda row: row, rows, signature)
        network = self.record_network(graph, job, given.inputs)
        with graph.within("loss"):
            self.results = self.record_results(graph, job, network, given)
        outputs = [tensor for results in self.results.values() for tensor in results]
        self.program = UnfusedProgram(graph.ops, outputs)

        self.layers = network.summary
        self.layout = lay_out_parameters(network)
        self.weights = weights or replace(self.layout.make_buffer("weights", precision.real), constant=True)
        self.layout.place_tensors(collect_tensors(network), self.weights)

    def record_network(self, graph: Graph, job: Job, inputs: Mapping[str, Tensor]) -> Network:
        layers, widths = job.model.resolved_layers, self.signature.widths
        return build_network(graph, self.batch, layers, inputs, widths, training=False, known=self.features)

    def record_results(
        self, graph: Graph, job: Job, network: Network, given: Fields[Tensor]
    ) -> dict[str, Results]:
        """Record what the host reads after each batch. A subclass may read something other than outputs."""
        results = {}
        for name, head in job.heads.items():
            output, target = network.outputs[name], given.targets[name]
            found = (
                graph.map(lambda value: value, output, dtype=self.real),
                head.loss.compute_losses(graph, output, target),
                head.loss.compute_sample_weights(graph, target),
            )
            results[name] = tuple(filter(None, found))
        return results


def _make_blank_sample(signature: Signature) -> Fields[Array]:
    return Fields(
        {name: np.zeros(rule.shape, rule.dtype) for name, rule in signature.inputs.items()},
        {
            name: task.make_blank_target(signature.preprocessing.size)
            for name, task in signature.outputs.items()
        },
    )


class Predictor:
    """Runs an `Inference` on its device."""

    def __init__(self, inference: Inference, plan: Plan, runtime: Runtime) -> None:
        self._inference, self._runtime, self._executable = inference, runtime, runtime.link(plan)

    def predict(self, samples: Samples, features: Iterable[Features] | None = None) -> Iterator[Batch]:
        """Yield the outputs batch by batch, in the order of the samples. For patches, a row is a tile."""
        batches = map(self._read_outputs, self.run_batches(samples, features))
        return blend_tiles(batches, samples, self._inference.signature)

    def predict_ahead(self, samples: Samples, features: Iterable[Features] | None = None) -> Iterator[Batch]:
        """Do the same as `predict`, but let a card run the next batch while the caller works on this one.

        Nothing else may run in the same pool until the last batch has been yielded.
        """
        batches = self._read_ahead(self.run_batches(samples, features))
        return blend_tiles(batches, samples, self._inference.signature)

    def _read_ahead(self, runs: Iterator[Fields[Array]]) -> Iterator[Batch]:
        running = next(runs, None)
        while running is not None:
            outputs = self._read_outputs(running)
            running = next(runs, None)
            yield outputs

    def run_batches(
        self, samples: Samples, features: Iterable[Features] | None = None
    ) -> Iterator[Fields[Array]]:
        """Run the plan on one batch after another, and yield each batch while its results can be read."""
        inference, runtime = self._inference, self._runtime
        batches = iterate_batches(samples, inference.signature, inference.rows)
        for stored, cached in zip(batches, features or itertools.repeat({})):
            arrays = prepare_for_device(stored, inference.signature, inference.real)
            for tensor, values in zip(inference.stored, arrays):
                runtime.write(tensor.view(values.shape), values)
            for name, tensor in inference.features.items():
                runtime.write(tensor.view(cached[name].shape), cached[name])
            runtime.write(inference.batch.valid, len(next(iter(stored))))
            self._executable.run()
            yield stored

    def _read_outputs(self, stored: Fields[Array]) -> Batch:
        count = len(next(iter(stored)))
        return {name: self._read(name, stored, count) for name in self._inference.results}

    def _read(self, name: str, stored: Fields[Array], count: int) -> Outputs:
        values, *losses = (self._runtime.read(tensor)[:count] for tensor in self._inference.results[name])
        return Outputs(values, stored.targets.get(name), *losses)
