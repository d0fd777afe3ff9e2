import copy

import pytest
import torch

from distcl.training.optimizers import AdamW, Sgd


@pytest.mark.parametrize(
    ("ours", "theirs", "keys"), [(AdamW, torch.optim.AdamW, {}), (Sgd, torch.optim.SGD, {"momentum": 0.9})]
)
def test_it_moves_weights_as_torch_s_own_does(ours, theirs, keys):
    layer = torch.nn.Linear(5, 3)
    twin, optimizer = copy.deepcopy(layer), ours([layer.weight], weight_decay=0.1)
    optimizer.add([layer.bias], lr_factor=0.5)
    groups = [{"params": [twin.weight]}, {"params": [twin.bias], "lr": 0.05}]
    reference = theirs(groups, lr=0.1, weight_decay=0.1, **keys)
    for inputs in torch.randn(6, 4, 5):
        for each in (layer, twin):
            each.zero_grad()
            each(inputs).square().sum().backward()
        optimizer.step(0.1)
        optimizer.restore(optimizer.saved())
        reference.step()
    torch.testing.assert_close(layer.state_dict(), twin.state_dict())
