"""A small module to compile in place of the network. The compiler's process imports it from here."""

import torch


class ScaleAndOffset(torch.nn.Module):
    def forward(self, depth):
        return 2 * depth, depth + 1
