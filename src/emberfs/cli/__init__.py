"""The command line: a module per command. Commands import what is slow only when they run."""
