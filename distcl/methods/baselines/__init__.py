"""Methods to compare against, each in one file. Their configs are in `config.py`."""
