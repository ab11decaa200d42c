"""Models for tasks beyond classification, exported from PyTorch with both of its exporters."""

import torch
import transformers as hf
from torch import nn
from torch.nn import functional

from .inputs import images


def _unit(inputs, outputs, size=1, stride=1, activation=nn.SiLU):
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), activation())


class _SplitBlock(nn.Module):
    """Half of the channels go through residual steps, and every stage is joined at the end."""

    def __init__(self, inputs, outputs, steps):
        super().__init__()
        half = outputs // 2
        self.enter, self.leave = _unit(inputs, outputs), _unit((2 + steps) * half, outputs)
        self.steps = nn.ModuleList(nn.Sequential(_unit(half, half, 3), _unit(half, half, 3)) for _ in range(steps))

    def forward(self, x):
        parts = list(self.enter(x).chunk(2, 1))
        for step in self.steps:
            parts.append(parts[-1] + step(parts[-1]))
        return self.leave(torch.cat(parts, 1))


class Detector(nn.Module):
    """In YOLO's style: a pooled pyramid, a neck that runs down and up, and boxes decoded in the graph."""

    BINS, CLASSES = 16, 80

    def __init__(self):
        super().__init__()
        self.stem = _unit(12, 16, 3)
        stages = ((16, 32, 1), (32, 64, 2), (64, 128, 2), (128, 256, 1))
        self.stages = nn.ModuleList(nn.Sequential(_unit(a, b, 3, 2), _SplitBlock(b, b, n)) for a, b, n in stages)
        self.narrow, self.pooled = _unit(256, 128), _unit(512, 256)
        self.neck = nn.ModuleList(_SplitBlock(a, b, 1) for a, b in ((384, 128), (192, 64), (192, 128), (384, 256)))
        self.down = nn.ModuleList(_unit(width, width, 3, 2) for width in (64, 128))
        outputs = 4 * self.BINS + self.CLASSES
        self.heads = nn.ModuleList(nn.Sequential(_unit(w, 64, 3), nn.Conv2d(64, outputs, 1)) for w in (64, 128, 256))

    def forward(self, x):
        levels = [self.stem(torch.cat([x[..., row::2, column::2] for row in (0, 1) for column in (0, 1)], 1))]
        for stage in self.stages:
            levels.append(stage(levels[-1]))
        pools = [self.narrow(levels[4])]
        for _ in range(3):
            pools.append(functional.max_pool2d(pools[-1], 5, 1, 2))
        top = self.pooled(torch.cat(pools, 1))
        middle = self.neck[0](torch.cat([functional.interpolate(top, scale_factor=2), levels[3]], 1))
        small = self.neck[1](torch.cat([functional.interpolate(middle, scale_factor=2), levels[2]], 1))
        medium = self.neck[2](torch.cat([self.down[0](small), middle], 1))
        large = self.neck[3](torch.cat([self.down[1](medium), top], 1))
        found = [self._decode(self.heads[n](level), 8 << n) for n, level in enumerate((small, medium, large))]
        return tuple(torch.cat(parts, 2) for parts in zip(*found, strict=True))

    def _decode(self, level, stride):
        batch, _, height, width = level.shape
        sides, scores = level.flatten(2).split([4 * self.BINS, self.CLASSES], 1)
        reach = (sides.view(batch, 4, self.BINS, -1).softmax(2) * torch.arange(self.BINS).view(-1, 1)).sum(2)
        centres = torch.stack(torch.meshgrid(torch.arange(width), torch.arange(height), indexing="xy")).flatten(1) + 0.5
        return torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1) * stride, scores.sigmoid()


class UNet(nn.Module):
    """Grows by transposed convolutions and by bilinear resizing, and pads to meet skips of odd size."""

    def __init__(self):
        super().__init__()

        def double(inputs, outputs):
            second = nn.Conv2d(outputs, outputs, 3, padding=1), nn.GroupNorm(4, outputs), nn.LeakyReLU(0.1)
            return nn.Sequential(_unit(inputs, outputs, 3, activation=nn.ReLU), *second)

        self.down = nn.ModuleList(double(a, b) for a, b in ((3, 16), (16, 32), (32, 64), (64, 128)))
        bilinear = nn.Sequential(nn.Conv2d(32, 16, 1), nn.Upsample(scale_factor=2, mode="bilinear", align_corners=True))
        self.grow = nn.ModuleList([nn.ConvTranspose2d(128, 64, 2, 2), nn.ConvTranspose2d(64, 32, 4, 2, 1), bilinear])
        self.up = nn.ModuleList(double(2 * width, width) for width in (64, 32, 16))
        self.classes = nn.Conv2d(16, 5, 1)

    def forward(self, x):
        skips = [self.down[0](x)]
        for block in self.down[1:]:
            skips.append(block(functional.max_pool2d(skips[-1], 2)))
        x = skips.pop()
        for grow, block, skip in zip(self.grow, self.up, reversed(skips), strict=True):
            x = grow(x)
            x = functional.pad(x, [0, skip.shape[3] - x.shape[3], 0, skip.shape[2] - x.shape[2]])
            x = block(torch.cat([skip, x], 1))
        return self.classes(x)


class FirstOutput(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


@torch.no_grad()
def seeded(kind, shape):
    """A model whose batch norms have seen data, which keeps every layer's values near 1."""
    torch.manual_seed(0)
    model = kind()
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            norm.bias.normal_(0.5, 0.1)
    model.train()(torch.from_numpy(images((4, *shape[1:]), seed=100)))
    return model


def write(name, path):
    """Export the model, and return its inputs. A name that ends in `_traced` uses the older exporter."""
    kind = name.removesuffix("_traced")
    if kind == "vit_b16":
        x = images((1, 3, 224, 224), seed=0)
        model = FirstOutput(hf.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224"))
    elif kind == "whisper_tiny":
        x = images((1, 1, 80, 3000), seed=0)[0] / 2
        model = FirstOutput(hf.WhisperModel.from_pretrained("openai/whisper-tiny").encoder)
    else:
        x = images((1, 3, 320, 416) if kind == "detector" else (1, 3, 150, 203), seed=0)
        model = seeded(Detector if kind == "detector" else UNet, x.shape)
    settings = {"dynamo": False, "opset_version": 14, "dynamic_axes": {"x": {0: "batch"}}} if name != kind else {}
    torch.onnx.export(
        model.eval(), (torch.from_numpy(x),), path, input_names=["x"], external_data=False, verbose=False, **settings
    )
    return {"x": x}
