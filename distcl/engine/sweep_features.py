"""Computes a frozen trunk's features once for all the runs of a sweep that share them."""

from collections import defaultdict
from contextlib import closing, suppress

from distcl.errors import DistclError
from distcl.settings import TrunkConfig
from distcl.settings.config import Config
from distcl.store.folder import Folder


def compute_shared_features(configs: list[Config], folder: Folder, address: str | None) -> None:
    """Into the sweep's cache, on all of the cluster. The runs then find them there."""
    sharing: dict[str, list[Config]] = defaultdict(list)
    for config in configs:
        method = config.method
        if isinstance(method, TrunkConfig) and method.learns_from_features:
            listed = config.scenario.class_order if isinstance(config.scenario.class_order, list) else []
            subset = [config.seed, config.scenario] if config.scenario.classes or config.scenario.domains else []
            data = config.data.model_dump(exclude={"test", "validation"})
            sharing[
                repr([method.pretrained, method.pretrained_file, method.inserts, data, sorted(listed), subset])
            ].append(config)
    for first, *others in sharing.values():
        if others:
            with suppress(DistclError):  # each run then meets it again, and reports it as its own
                _compute(first, folder, address)


def _compute(config: Config, folder: Folder, address: str | None) -> None:
    from distcl.engine.demand import demand_of
    from distcl.engine.reading import read_on_workers
    from distcl.engine.setup import set_up
    from distcl.runtime.connect import Cluster

    setup = set_up(config, stored=None)
    with closing(Cluster(address)) as cluster:
        pool = cluster.pool(config.cluster, demand_of(config.method, setup))
        read_on_workers(setup, pool, folder, setup.plan.selections)
