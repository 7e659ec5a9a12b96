"""Messages generated from proto/ at build time, and the table of methods."""
