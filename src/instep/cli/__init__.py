"""The command line: one module for each command's flags and output, in folders by subject."""
