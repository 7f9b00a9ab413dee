"""The config that `supervisorctl init` prints for a folder of models."""

from pathlib import Path

from supervisor.config.generated import GeneratedConfig
from supervisor.config.models.folder import ModelFolder
from supervisor.config.models.names import give_names
from supervisor.config.tables import errors_in


def discover(folder: Path) -> GeneratedConfig:
    """Raises ConfigError."""
    with errors_in(str(folder)):
        if not folder.is_dir():
            raise ValueError("it is not a folder")
        models, notes = ModelFolder(folder.absolute()).search()
        if not models:
            raise ValueError("; ".join(["there is no GGUF model in it", *notes[:5]]))
        config = GeneratedConfig(units={name: model.unit_keys() for name, model in give_names(models, {}).items()})
        for note in notes:
            config.warn(note)
        config.comment_out_invalid_units()
    return config
