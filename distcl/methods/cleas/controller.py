"""Controllers, which give an action for each neuron in play, and the search that trains them by REINFORCE.

Bit 0 of an action says "use" and bit 1 "widen the kernel". It all runs on the driver.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from distcl.common.randomness import Key, seeded
from distcl.methods.cleas.config import CleasConfig

UNUSABLE = -1.0
"""The reward of a candidate with an empty layer."""


class Controller(nn.Module):
    """CLEAS: reads a whole string of earlier actions, and answers each with a new one."""

    def __init__(self, places: Tensor, actions: int, hidden: int) -> None:
        """`places` [neurons, ·] tells each neuron's layer, and whether it is new."""
        super().__init__()
        self.places, self.actions = places, actions
        self.lstm = nn.LSTM(actions + places.shape[1], hidden, batch_first=True)
        self.output = nn.Linear(hidden, actions)
        nn.init.normal_(self.output.weight, std=0.01)
        nn.init.zeros_(self.output.bias)

    def act(self, states: Tensor) -> tuple[Tensor, Tensor]:
        """For states [rollouts, neurons]: as many action strings, and the log-probability of each."""
        policy = torch.distributions.Categorical(logits=self.output(self.lstm(self.encode(states, self.places))[0]))
        actions = policy.sample()
        return actions, policy.log_prob(actions).sum(1)

    def encode(self, actions: Tensor, places: Tensor) -> Tensor:
        return torch.cat([F.one_hot(actions, self.actions), places.expand(len(actions), -1, -1)], 2)


class StandardController(Controller):
    """Standard NAS: has no state to read; each action is the input of the next."""

    def act(self, states: Tensor) -> tuple[Tensor, Tensor]:
        chosen, memory = [torch.zeros_like(states[:, :1])], None
        with torch.no_grad():
            for place in self.places.split(1):
                outputs, memory = self.lstm(self.encode(chosen[-1], place), memory)
                chosen.append(self.output(outputs[:, 0]).softmax(1).multinomial(1))
        actions = torch.cat(chosen, 1)
        logits = self.output(self.lstm(self.encode(actions[:, :-1], self.places))[0])
        return actions[:, 1:], torch.distributions.Categorical(logits=logits).log_prob(actions[:, 1:]).sum(1)


class RandomController(Controller):
    def act(self, states: Tensor) -> tuple[Tensor, Tensor]:
        return torch.randint_like(states, self.actions), torch.zeros(len(states), requires_grad=True)


CONTROLLERS = {"cleas": Controller, "nas": StandardController, "random": RandomController}


def search(
    config: CleasConfig, widths: list[int], key: Key, reward: Callable[[int, np.ndarray], list[float]]
) -> tuple[np.ndarray, np.ndarray]:
    """Returns all candidates' actions and rewards. Each layer has its `widths` old neurons, then the new ones.

    `reward(first, actions)` is asked for several candidates at once, which are numbered from `first`.
    """
    settings, choices = config.controller, 4 if config.grow_kernels else 2
    layers = torch.arange(len(widths)).repeat_interleave(torch.tensor(widths) + config.new)
    is_new = torch.cat([torch.arange(width + config.new) >= width for width in widths])
    with seeded(*key, "controller"):
        places = 3 * F.one_hot(2 * layers + is_new).float()  # louder than the actions, which start as noise
        controller = CONTROLLERS[settings.kind](places, choices, settings.hidden)
        states = torch.randint(choices, (config.rollouts, len(layers)))
    optimizer = torch.optim.RMSprop(controller.parameters(), settings.lr, alpha=0.9)
    tried: list[Tensor] = []
    rewards: list[float] = []

    while len(rewards) < config.candidates:
        earlier = len(rewards)
        episode: list[tuple[Tensor, Tensor]] = []
        while len(episode) < settings.episode and len(rewards) < config.candidates:
            with seeded(*key, "act", len(rewards)):
                if not episode:
                    explore = torch.rand(len(states), 1) < settings.exploration
                    states = torch.randint_like(states, choices).where(explore, states)
                states, log_probabilities = controller.act(states[: config.candidates - len(rewards)])
            tried.append(states)
            rewards += reward(len(rewards), states.numpy())
            episode.append((log_probabilities, torch.tensor(rewards[-len(states) :])))
        # Rollouts side by side are each other's baseline, which never lags as the rewards rise.
        expected = baseline(rewards[earlier:], 0) if config.rollouts > 1 else baseline(rewards[:earlier] or rewards, 1)
        loss, remaining = torch.zeros(()), torch.zeros(config.rollouts)
        for log_probabilities, gained in reversed(episode):
            remaining = remaining + F.pad(gained - expected, (0, config.rollouts - len(gained)))
            loss = loss - (remaining[: len(gained)] * log_probabilities).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return torch.cat(tried).numpy(), np.array(rewards)


def baseline(rewards: list[float], recency: float) -> float:
    """A mean in which the newest reward weighs exp(`recency`) times as much as the oldest."""
    usable = [reward for reward in rewards if reward != UNUSABLE] or [0.0]
    return float(np.average(usable, weights=np.exp(np.linspace(-recency, 0, len(usable)))))
