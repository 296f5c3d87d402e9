"""The subcommands of `relay-gym`. Each module adds its own through `register(app)`."""
