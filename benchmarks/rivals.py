"""The ways to run a training step in PyTorch. The fastest of them is the peer."""

import contextlib

import torch

from tests.peer import Peer, peer_loss, peer_optimizer

torch._dynamo.config.recompile_limit = 64  # every model compiles the same function
torch.backends.cudnn.benchmark = True

# Whether maps are channels-last, and whether the model goes through torch.compile.
MODES = {
    "eager": (False, False),
    "eager channels-last": (True, False),
    "compiled": (False, True),
    "compiled channels-last": (True, True),
}


class Rival:
    """A job's model, loss and optimizer, starting from the given weights."""

    def __init__(self, job, data, weights, mode, device="cpu", bfloat16=False):
        channels_last, compiled = MODES[mode]
        self.layout = torch.channels_last if channels_last else torch.contiguous_format
        self.model = Peer(job.model.resolved_layers, data.train.x.shape[1:], len(data.classes))
        self.model.load_state_dict({name: torch.tensor(array) for name, array in weights.items()})
        self.model.to(device, memory_format=self.layout)
        self.rule, self.device = data.preprocessing, device
        self.optimizer = peer_optimizer(job.optimizer, self.model, fused=True)
        self.precision = torch.autocast(device, torch.bfloat16) if bfloat16 else contextlib.nullcontext()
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
