"""How emberfs behaves as files, data, clients and nodes grow."""
