"""Finds the models in a folder, for `supervisorctl init` and for `models_dir`."""
