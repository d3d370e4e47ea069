"""The `engine` command. Only it turns errors into exit statuses."""
