"""The ways to run a training step in PyTorch. The fastest of them is the peer."""

import torch

from tests.peer import Peer, peer_loss, peer_optimizer

torch._dynamo.config.recompile_limit = 64  # every model compiles the same function
torch.backends.cudnn.benchmark = True
torch.backends.cudnn.allow_tf32 = False  # float32 means the same on both sides

# Whether maps are channels-last, and whether the model goes through torch.compile.
MODES = {
    "eager": (False, False),
    "eager channels-last": (True, False),
    "compiled": (False, True),
    "compiled channels-last": (True, True),
}
ON_A_CARD = ("eager channels-last", "compiled channels-last")  # each as a CUDA graph


class Rival:
    """A job's model, loss and optimizer, starting from the given weights."""

    def __init__(self, job, data, weights, mode, device="cpu", bfloat16=False):
        channels_last, compiled = MODES[mode]
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.model = Peer(job.model.resolved_layers, data.train.x.shape[1:], len(data.classes))
        self.start = {name: torch.tensor(array) for name, array in weights.items()}
        self.model.load_state_dict(self.start)
        self.model.to(device, memory_format=self.layout)
        self.rule, self.device = data.preprocessing, device
        self.optimizer = peer_optimizer(job.optimizer, self.model, fused=True)
        self.precision = torch.autocast(device, torch.bfloat16, enabled=bfloat16, cache_enabled=False)
        criterion = peer_loss(job.loss)

        def loss(x, y):
            return criterion(self.model(x), y)

        self.loss = torch.compile(loss, dynamic=False) if compiled else loss

    def normalised(self, images):
        x = (torch.tensor(images) / 255 - torch.tensor(self.rule.mean)) / torch.tensor(self.rule.std)
        return x.permute(0, 3, 1, 2).to(self.device).contiguous(memory_format=self.layout)

    def set_rate(self, rate):
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def step(self, x, y):
        self.optimizer.zero_grad()
        with self.precision:
            loss = self.loss(x, y)
        loss.backward()
        self.optimizer.step()
        return loss.detach()

    def graphed(self, x, y):
        """A function that replays the whole step on this batch, from the first weights on."""
        with torch.cuda.stream(side := torch.cuda.Stream()):
            side.wait_stream(torch.cuda.default_stream())
            for _ in range(3):  # to compile, choose algorithms and make the optimizer's state
                self.step(x, y)
        torch.cuda.synchronize()
        self.optimizer.zero_grad()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            loss = self.step(x, y)
        self.model.load_state_dict(self.start)
        for state in self.optimizer.state.values():
            state["momentum_buffer"].zero_()

        def replay(_alive=(self, x, y)):  # the graph holds bare pointers
            graph.replay()
            return loss

        return replay
