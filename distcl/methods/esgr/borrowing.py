"""Takes the generators of a finished run, to spare a variant of it their training."""

from distcl.errors import InputError
from distcl.methods.esgr.config import EsgrConfig
from distcl.store.run_folder import RunFolder
from distcl.training.workspace import Workspace


def lent_state(config: EsgrConfig, work: Workspace) -> dict[str, object]:
    """The state of the run that `generators_from` names."""
    path = config.generators_from
    lender = RunFolder(path)
    described, (seed, _) = lender.described_config(), work.key
    theirs = described.method
    if not isinstance(theirs, EsgrConfig) or theirs.generator != config.generator:
        raise InputError(f"method.generators_from: {path} has other method.generator settings")
    state, _ = lender.final()
    if described.seed != seed or not work.has_this_data(state.record.fingerprint):
        raise InputError(f"method.generators_from: {path} is not a finished run on the same data, tasks and seed")
    return state.model
