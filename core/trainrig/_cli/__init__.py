"""The `engine` command and the Python API. Only the command turns errors into exit statuses."""
