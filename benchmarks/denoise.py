"""The wavelet beside scikit-image, and Table 1's networks beside PyTorch, which must be installed for this."""

import numpy as np
import optax
import torch
from flax import nnx
from skimage.restoration import denoise_wavelet

import mptjax as mpt
from benchmarks.common import announce, header, row, steady
from mptjax._runtime.blocks import map_blocks
from mptjax._runtime.kernels import network_kernel
from mptjax.paper.training.loop import training_step


class TorchCNN(torch.nn.Module):
    def __init__(self):
        super().__init__()
        forward, backward = torch.nn.Conv1d, torch.nn.ConvTranspose1d
        self.layers = torch.nn.ModuleList(
            [forward(3, 12, 3), forward(12, 48, 3), backward(48, 12, 3), backward(12, 9, 3)]
        )
        self.output = torch.nn.Linear(9, 3)

    def forward(self, x):
        x = x.mT
        for layer in self.layers:
            x = layer(x).relu()
        return self.output(x.mT)


class TorchGRU(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.output = torch.nn.GRU(3, 9, 2, batch_first=True), torch.nn.Linear(9, 3)

    def forward(self, x):
        return self.output(self.layers(x)[0])


def ported(state, model):
    """The PyTorch `model` with the weights of a Flax network."""

    def name(path):
        return f"layers.{path[2]}_l{path[1]}" if path[-1][-3:] in ("_ih", "_hh") else ".".join(map(str, path))

    model.load_state_dict({name(path): torch.tensor(np.array(value[...])) for path, value in nnx.to_flat_state(state)})
    return model


def compare(name, ours, theirs, inputs, targets):
    graph, state = nnx.split(ours)
    theirs, x, y = ported(state, theirs), torch.tensor(inputs), torch.tensor(targets)
    adam, torch_adam = optax.adam(1e-3), torch.optim.Adam(theirs.parameters(), 1e-3)

    def network(parameters, series):
        return nnx.merge(graph, parameters)(series)

    block = network_kernel(lambda parameters, series, count: network(parameters, series))

    def infer():
        return map_blocks(block, state, inputs, len(inputs) // 2)

    @torch.inference_mode()
    def torch_infer():
        return theirs(x).numpy()

    def torch_step():
        torch_adam.zero_grad()
        ((theirs(x) - y) ** 2).mean((1, 2)).sqrt().mean().backward()
        torch_adam.step()

    difference, step, moments = (
        abs(infer() - torch_infer()).max(),
        training_step(network, adam, False),
        adam.init(state),
    )
    times = 1e3 * np.array(
        [
            steady(call, repeats=15)
            for call in (infer, torch_infer, lambda: step(state, moments, inputs, targets, 0), torch_step)
        ]
    )
    row(name, difference, *times[:2], times[1] / times[0], *times[2:], times[3] / times[2])


def main():
    announce()
    random = np.random.default_rng(2027)
    series = np.cumsum(random.normal(size=(2000, 500, 3)), 1).astype(np.float32)
    options = {"wavelet": "coif2", "wavelet_levels": 5, "method": "VisuShrink", "mode": "soft"}
    ours, theirs = steady(
        lambda: mpt.denoise.wavelet(series, boundary="symmetric"),
        lambda: [denoise_wavelet(one, channel_axis=-1, **options) for one in series],
        repeats=3,
    )
    print(f"Wavelet on 2,000 × 500 × 3: {ours:.3f} s, scikit-image {theirs:.2f} s; faster by {theirs / ours:.1f}")
    header(
        "200 × 500 × 3",
        "largest difference",
        "inference (ms)",
        "PyTorch",
        "faster by",
        "training step (ms)",
        "PyTorch",
        "faster by",
    )
    inputs, targets = random.normal(size=(2, 200, 500, 3)).astype(np.float32)
    compare("CNN", mpt.denoise.CNN(nnx.Rngs(0)), TorchCNN(), inputs, targets)
    compare("GRU", mpt.denoise.GRU(nnx.Rngs(0)), TorchGRU(), inputs, targets)


if __name__ == "__main__":
    main()
