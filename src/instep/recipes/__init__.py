"""The training algorithms: each is a config, a row format and a loss."""
