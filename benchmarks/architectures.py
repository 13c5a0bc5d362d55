"""Workloads of other kinds than transformer encoders and ResNet. Their weights are random, so nothing is downloaded."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.workloads import First, training_step, transformers


def _with_statistics(model, x):
    """The model for inference, once its batch norms have seen a batch. Without that, activations would die out."""
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            norm.momentum = 1.0
            nn.init.ones_(norm.weight)
    with torch.no_grad():
        model.train()(torch.randn(4, *x.shape[1:]))
    return model.eval(), (x,)


def _family(name, argument, shape, **settings):
    config = getattr(transformers(), f"{name}Config")(**settings)
    return _with_statistics(First(transformers().AutoModel.from_config(config), (argument,)), torch.randn(shape))


def mobilenet_v2():
    return _family("MobileNetV2", "pixel_values", (1, 3, 224, 224), tf_padding=False, layer_norm_eps=1e-8)


def convnext_tiny():
    return _family("ConvNext", "pixel_values", (1, 3, 224, 224), layer_scale_init_value=0.5)


def swin_tiny():
    return _family("Swin", "pixel_values", (1, 3, 224, 224))


def wav2vec2_3s():
    return _family("Wav2Vec2", "input_values", (1, 48000), num_hidden_layers=4, mask_time_prob=0.0)


def _two_convolutions(inputs, outputs):
    stages = ([nn.Conv2d(n, outputs, 3, padding=1), nn.GroupNorm(8, outputs), nn.SiLU()] for n in (inputs, outputs))
    return nn.Sequential(*(layer for stage in stages for layer in stage))


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(_two_convolutions(*pair) for pair in ((3, 16), (16, 32), (32, 64), (64, 128)))
        self.up = nn.ModuleList(_two_convolutions(3 * width, width) for width in (64, 32, 16))
        self.head = nn.Conv2d(16, 2, 1)

    def forward(self, x):
        levels = [self.down[0](x)]
        for stage in self.down[1:]:
            levels.append(stage(F.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for stage in self.up:
            x = stage(torch.cat([F.interpolate(x, scale_factor=2.0, mode="bilinear"), levels.pop()], 1))
        return self.head(x)


def unet_256():
    return UNet().eval(), (torch.randn(1, 3, 256, 256),)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(80, 256, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(512, 32)

    def forward(self, x):
        states, _ = self.lstm(x)
        return self.head(states).log_softmax(-1)


def bilstm_300():
    return Tagger().eval(), (torch.randn(1, 300, 80),)


def train_mobilenet():
    config = transformers().MobileNetV2Config(tf_padding=False, num_labels=10, classifier_dropout_prob=0.0)
    net = First(transformers().MobileNetV2ForImageClassification(config), ("pixel_values",))
    optimizer = torch.optim.SGD(net.parameters(), 1e-5, momentum=0.9)
    return training_step(net, optimizer), (torch.randn(16, 3, 96, 96), torch.randint(10, (16,)))
